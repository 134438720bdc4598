"""What shapes a request's answers: the constraints on their tokens, and how their text is to be parsed."""

import logging
import re
from collections import defaultdict
from functools import cache, cached_property
from math import inf
from typing import Any, TypedDict

from spd.engine.requests.dialects import CALLS, CHANNELS, HARMONY, HERMES, REASONINGS, RECIPIENT, Layout, sign_in
from spd.engine.requests.grammars import Grammars
from spd.engine.requests.text import Tokenizer
from spd.engine.requests.tools import Tools
from spd.speculation.sampling.constraint import Rules, bits
from spd.speculation.sampling.thinking import Budget
from spd.stages.errors import InputError

log = logging.getLogger(__name__)

ENDING_TOKENS = 32  # enough of a prompt's end to hold the marks of an empty reasoning


class Shape(TypedDict):
    grammar: str | None
    banned: list[list[int]]  # sequences of tokens
    reply_form: dict[str, Any] | None  # see `ReplyReader`
    marks: list[int]  # the special tokens that the parser has to see
    budgeted: list[Any] | None  # the `Layout`, if the answer may reason and has a budget for that


class Shaper:
    def __init__(self, tokenizer: Tokenizer | None, vocabulary: int, eos_tokens: frozenset[int]) -> None:
        self._given_tokenizer, self._vocabulary, self._eos_tokens = tokenizer, vocabulary, eos_tokens

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._given_tokenizer is None:
            raise InputError(
                "Structured output, bad_words and thinking_token_budget need a tokenizer, and this model has none. "
                "Name one."
            )
        return self._given_tokenizer

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self._tokenizer, self._vocabulary, self._eos_tokens)

    def check(self, shared: dict[str, Any]) -> None:
        """Compiles a whole job's constraint, so that a bad one is refused once, and not on every line."""
        if structured := shared.get("structured_outputs"):
            self.grammars.write(structured, Layout(), Tools([]))
        if shared.get("thinking_token_budget", -1) >= 0:
            self._budgeted(self._tokenizer.template({}), [], None)

    def shape(
        self,
        prompt: list[int],
        settings: dict[str, Any],
        tools: Tools,
        arguments: dict[str, Any] | None,  # those of the chat template, or None for a raw prompt
        begun: str | None,  # the start of the answer, if the user has written it
        cache_salt: str,
    ) -> Shape:
        structured, words = settings["structured_outputs"], list(settings["bad_words"])
        template = "" if arguments is None else self._tokenizer.template(arguments)
        own_calls = sign_in(template, CALLS)
        is_constrained = bool(structured or tools.needs_grammar)
        layout = self._reasoning(template, prompt, begun)
        if tools.functions:
            layout = layout._replace(calls_sign=own_calls or HERMES.mark)
        elif own_calls and (arguments or {}).get("tools") and not is_constrained:
            words.append(RECIPIENT if CALLS[own_calls] is CHANNELS else CALLS[own_calls].mark)
        grammar = self.grammars.write(structured, layout, tools, cache_salt) if is_constrained else None

        form: dict[str, Any] | None = None
        stated = getattr(self._tokenizer.hf, "response_template", None) if template else None
        if stated and not (grammar and layout.calls):
            fields = {name: each for name, each in stated["fields"].items() if layout.calls or name != "tool_calls"}
            form = {"template": stated | {"fields": fields}, "prefix": self._tokenizer.decode(prompt, False)}
            spelt = repr(fields).replace("\\", "")
        elif any(layout):
            if layout.calls and not own_calls and not grammar:
                _warn_of_unknown_calls()
            form, spelt = {"layout": list(layout)}, layout.marks
        marks = []
        if form:
            form["parameters"], special = tools.parameters, self._tokenizer.special.items()
            marks = [token for text, token in special if text in spelt and token not in self._eos_tokens]
        budgeted = None
        if settings["thinking_token_budget"] >= 0:
            budgeted = self._budgeted(template or self._tokenizer.template({}), prompt, begun)
        banned = self._spellings(list(filter(None, words)))
        return Shape(grammar=grammar, banned=banned, reply_form=form, marks=marks, budgeted=budgeted)

    def rules(
        self, shape: Shape, settings: dict[str, Any], stop_tokens: frozenset[int], cache_salt: str
    ) -> Rules | None:
        grammar, listed, size = shape["grammar"], settings["allowed_token_ids"], self._vocabulary
        if not (grammar or listed or shape["banned"] or shape["budgeted"]):
            return None
        budget = self._budget(Layout(*shape["budgeted"]), settings) if shape["budgeted"] else None
        allowed = bits(listed, size) if listed else None
        if grammar and allowed is None and self._tokenizer.size > size:  # Some tokens have no logit.
            allowed = (1 << size) - 1
        banned: dict[tuple[int, ...], int] = defaultdict(int)
        for *before, last in shape["banned"]:
            banned[tuple(before)] |= 1 << last
        if not grammar:
            return Rules(size, None, allowed, dict(banned), stop_tokens, settings["min_tokens"], budget)
        # Nothing can follow a grammar's end. So ignore_eos only puts EOS off for as long as possible.
        first_end = inf if settings["ignore_eos"] else settings["min_tokens"]
        allowed = allowed and allowed | bits(self._eos_tokens, size)
        compiled = self.grammars.compiler.compile(grammar, cache_salt)
        return Rules(size, compiled, allowed, dict(banned), stop_tokens | self._eos_tokens, first_end, budget)

    def _budgeted(self, template: str, prompt: list[int], begun: str | None) -> list[Any] | None:
        if not sign_in(template, REASONINGS):
            raise InputError(
                "thinking_token_budget needs a model that reasons, and this chat template has no marks for that. "
                "Remove it, or use max_tokens."
            )
        return list(layout) if (layout := self._reasoning(template, prompt, begun)).reasoning else None

    def _budget(self, layout: Layout, settings: dict[str, Any]) -> Budget:
        reasoning, tokenizer = layout.reasoning, self._tokenizer
        assert reasoning
        return Budget(
            settings["thinking_token_budget"],
            reasoning.opening.encode(),
            reasoning.closing.encode(),
            tokenizer.continuation(reasoning.closing),
            tokenizer.token_bytes,
            is_open=layout.is_reasoning,
            reopens=reasoning is HARMONY,
        )

    def _reasoning(self, template: str, prompt: list[int], begun: str | None) -> Layout:
        """Returns the layout without calls. It has no reasoning if the prompt leaves no room for any."""
        if not (sign := sign_in(template, REASONINGS)):
            return Layout()
        opening, closing, _ = REASONINGS[sign]
        if begun is not None:
            return Layout(sign, is_reasoning=True) if opening in begun and closing not in begun else Layout()
        ending = self._tokenizer.decode(prompt[-ENDING_TOKENS:], skip_special=False)
        found = re.search(rf"{re.escape(opening)}\s*({re.escape(closing)}\s*)?$", ending)
        if found and not found[1]:
            return Layout(sign, is_reasoning=True)
        starts_line = f"\\n{opening}" in template and not ending.endswith("\n")
        return Layout("" if found else sign, starts_line=starts_line)

    def _spellings(self, words: list[str]) -> list[list[int]]:
        """As in vLLM, a word is banned as the tokenizer spells it, at the start of a text and after a space."""
        texts = dict.fromkeys(text for word in words for text in (word, f" {word.lstrip()}"))
        try:
            return list(filter(None, (self._tokenizer.encode(text, templated=True) for text in texts)))
        except TypeError:
            raise InputError("bad_words holds a lone surrogate, which is not text. Remove it.") from None


@cache
def _warn_of_unknown_calls() -> None:
    log.warning(
        "This chat template writes tool calls in a form that spd does not know, so they may stay in the text. "
        "Give the tokenizer a response_template, or force calls with tool_choice."
    )
