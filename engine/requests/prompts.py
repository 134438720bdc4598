"""Turns what a user gives into a checked Request."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from spd.engine.requests import params, size
from spd.engine.requests.chat import Chat
from spd.engine.requests.conversation import LastPrompt
from spd.engine.requests.messages import as_messages
from spd.engine.requests.request import Request
from spd.engine.requests.shaping import Shape, Shaper
from spd.engine.requests.text import Tokenizer, read_text
from spd.engine.requests.tools import Tools
from spd.speculation.sampling.sampler import digest
from spd.stages.errors import ContextError, InputError
from spd.stages.loading.source import Source
from spd.stages.spec import ModelSpec

Prompt = str | list[int] | list[dict[str, Any]]  # text, token ids or chat messages
MOST_PROMPT_CHARACTERS = 5_000_000  # a tokenizer takes some hundred bytes of memory for each


@dataclass
class Style:
    """How text and messages become tokens."""

    chat: bool | str = "auto"
    system_prompt: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.chat != "auto" and not isinstance(self.chat, bool):
            raise InputError(f"chat must be auto, true or false, not {self.chat!r:.80}.")
        if not isinstance(self.system_prompt, str | None):
            raise InputError(f"system_prompt must be a string, not {self.system_prompt!r:.80}.")
        if not isinstance(self.chat_template_kwargs, dict):
            raise InputError('chat_template_kwargs must be an object, such as {"enable_thinking": false}.')


class Order(NamedTuple):
    """A checked and tokenised request, as JSON values that can go to another process."""

    id: Any
    prompt: list[int]
    settings: dict[str, Any]
    shape: Shape
    first_sample: int
    cache_salt: str
    most_size: int = size.MOST_SIZE


@dataclass
class RequestMaker:
    tokenizer: Tokenizer | None
    defaults: dict[str, Any]  # from generation_config.json
    eos_tokens: frozenset[int]
    vocab_size: int
    context: int
    most_excess: int = 4 * MOST_PROMPT_CHARACTERS  # the most bytes of a text that may exceed the context

    @cached_property
    def shaper(self) -> Shaper:
        return Shaper(self.tokenizer, self.vocab_size, self.eos_tokens)

    def settings(
        self, request_id: Any, shared: dict[str, Any], own: dict[str, Any], echoes: bool = False
    ) -> dict[str, Any]:
        """Resolves one request's sampling settings. `echoes` says that its answer will include the prompt.

        A request's own seed is used as it is. A shared seed is mixed with the request's id, so that repeated prompts
        give different samples.
        """
        settings = params.resolve(self.defaults, shared, own)
        if settings["max_tokens"] == 0 and settings["prompt_logprobs"] is None and not echoes:
            raise InputError("max_tokens must be 1 or more, unless prompt_logprobs asks to score the prompt.")
        if "seed" in shared and "seed" not in own:
            settings["seed"] = digest(shared["seed"], str(request_id))
        return settings

    def make(
        self, request_id: Any, prompt: Prompt, settings: dict[str, Any], style: Style, first_sample: int = 0
    ) -> Request:
        return self.build(self.order(request_id, prompt, settings, style, first_sample))

    def order(
        self,
        request_id: Any,
        prompt: Prompt,
        settings: dict[str, Any],
        style: Style,
        first_sample: int = 0,
        cache_salt: str = "",
        last: LastPrompt | None = None,
    ) -> Order:
        """Does the slow half of `make`, which holds every check."""
        kept, most = settings["truncate_prompt_tokens"], settings["max_tokens"]
        prompt, style, tools = self.with_tools(prompt, style, settings)
        tokens = self.encode(prompt, style, may_exceed=bool(kept), last=last)
        if kept:
            tokens = tokens[-(max(1, self.context - (1 if most is None else most)) if kept < 0 else kept) :]
        if len(tokens) + (most != 0) > self.context:
            raise ContextError(
                self.context,
                f"The prompt has {len(tokens)} tokens, which leaves no room in the context. Shorten it, or raise "
                "max_context.",
            )
        size.require_size(size.stated_size(len(tokens), settings, self.context))
        if settings["stop"] and not self.tokenizer:
            raise InputError("stop needs a tokenizer, and this model has none. Use stop_token_ids.")
        self.check_ids("stop_token_ids", settings["stop_token_ids"])
        self.check_ids("allowed_token_ids", settings["allowed_token_ids"])
        self.check_ids("logit_bias", list(map(int, settings["logit_bias"])))
        arguments = style.chat_template_kwargs if self._is_chat(prompt, style) else None
        continued = arguments and arguments.get("continue_final_message")
        begun = as_messages(prompt)[-1]["content"] if continued else None
        shape = self.shaper.shape(tokens, settings, tools, arguments, begun, cache_salt)
        return Order(request_id, tokens, settings | {"tools": []}, shape, first_sample, cache_salt)

    def together(self, orders: Iterable[Order], held: int = 0) -> list[Order]:
        """Shares the limit on a request's size among the orders that make up one, which already has the size `held`."""
        sized = []
        for order in orders:
            sized.append((order, stated := size.stated_size(len(order.prompt), order.settings, self.context)))
            held += stated
            if len(sized) > 1:  # Each has a copy of the settings, which may be long.
                held += len(repr((order.settings, order.shape))) // size.CHARACTERS_PER_TOKEN
            size.require_size(held)
        return [order._replace(most_size=stated + (size.MOST_SIZE - held) // len(sized)) for order, stated in sized]

    def build(self, order: Order) -> Request:
        tokenizer, tokens, settings, most = self.tokenizer, order.prompt, order.settings, order.settings["max_tokens"]
        reasons: dict[int, str | int] = {token: token for token in settings["stop_token_ids"]}
        # A skipped token has no text in which its stop string could be found.
        if tokenizer and settings["skip_special_tokens"]:
            reasons |= {tokenizer.special[stop]: stop for stop in settings["stop"] if stop in tokenizer.special}
        stop_tokens = frozenset(reasons).union(() if settings["ignore_eos"] else self.eos_tokens)
        return Request(
            order.id,
            tokens,
            settings,
            stop_tokens,
            self.context if most is None else min(self.context, len(tokens) + most),
            tokenizer.decode if tokenizer else None,
            tokenizer.stream_opener(tokens, settings, frozenset(order.shape["marks"])) if tokenizer else None,
            first_sample=order.first_sample,
            rules=self.shaper.rules(order.shape, settings, stop_tokens, order.cache_salt),
            reply_form=order.shape["reply_form"],
            cache_salt=order.cache_salt,
            most_size=order.most_size,
            stop_reasons=reasons,
        )

    def _is_chat(self, prompt: Any, style: Style) -> bool:
        if isinstance(prompt, str):
            return self.is_templated(style)
        return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)

    def with_tools(self, prompt: Prompt, style: Style, settings: dict[str, Any]) -> tuple[Prompt, Style, Tools]:
        """Hands the tools to the chat template. If that has no place for them, a forced call is asked for in words."""
        arguments, is_chat = dict(style.chat_template_kwargs), self._is_chat(prompt, style)
        offered = (is_chat and arguments.pop("tools", None)) or settings["tools"]
        tools = Tools.of(offered, settings)
        if not offered:
            return prompt, style, tools
        if not is_chat:
            raise InputError("tools go to the chat template, and this prompt is raw. Give messages, or remove them.")
        arguments["tools"] = list(offered)
        if (
            tools.is_forced
            and self.tokenizer
            and not Chat(self.tokenizer, prompt, style.system_prompt, arguments).shows_tools
        ):
            first, *rest = as_messages(prompt)
            prompt = [first | {"content": tools.described() + first["content"]}, *rest]
            del arguments["tools"]
        return prompt, replace(style, chat_template_kwargs=arguments), tools

    def encode(
        self, prompt: Prompt, style: Style, may_exceed: bool = False, last: LastPrompt | None = None
    ) -> list[int]:
        """`last` is the conversation's prompt before this one, and becomes this one."""
        if not isinstance(prompt, str | list):
            raise InputError(f"A prompt must be text, token ids or chat messages, not {prompt!r:.80}.")
        if not prompt:
            raise InputError("The prompt is empty. Give it some content.")
        if isinstance(prompt, list) and not isinstance(prompt[0], dict):
            return self.check_ids("The prompt", prompt)
        if self.tokenizer is None:
            raise InputError("This model has no tokenizer, so it cannot read text. Give prompt_token_ids.")

        templated = self._is_chat(prompt, style)
        if templated:
            text = self.render(prompt, style)
        elif style.system_prompt is not None or style.chat_template_kwargs:
            raise InputError(
                "system_prompt and chat_template_kwargs need a chat template, and this prompt is sent raw. "
                "Leave them out, or use chat=true."
            )
        else:
            text = str(prompt)
        if len(text) > MOST_PROMPT_CHARACTERS:
            limit = f"exceed the limit of {MOST_PROMPT_CHARACTERS:,}"
            raise ContextError(self.context, f"The prompt's {len(text):,} characters {limit}. Shorten it.")
        try:
            is_long = len(text.encode()) > self.most_excess
        except UnicodeEncodeError as error:
            raise InputError(
                f"The prompt holds a lone surrogate, U+{ord(text[error.start]):04X}, which is not text. Remove it."
            ) from error
        known, rest = last.split(text, self.tokenizer) if last else ([], text)
        if (is_long or not may_exceed) and self.tokenizer.far_exceeds(rest, self.context - len(known)):
            limit = f", and the limit of {self.most_excess:,} bytes for such a text" if may_exceed else ""
            raise ContextError(
                self.context, f"The prompt's {len(text):,} characters exceed the context{limit}. Shorten it."
            )
        tokens = known + self.check_ids("The tokenised prompt", self.tokenizer.encode(rest, templated))
        if not tokens:
            raise InputError("The prompt has no tokens. Give it some content.")
        if last:
            last.text, last.tokens = text, tokens
        return tokens

    def is_templated(self, style: Style) -> bool:
        """Whether a prompt that is plain text becomes a user's message in the chat template."""
        if style.chat == "auto":
            return bool(self.tokenizer and self.tokenizer.template(style.chat_template_kwargs))
        return bool(style.chat)

    def render(self, prompt: str | list[Any], style: Style) -> str:
        assert self.tokenizer
        return Chat(self.tokenizer, prompt, style.system_prompt, style.chat_template_kwargs).text()

    def check_ids(self, what: str, tokens: list[Any]) -> list[int]:
        for token in tokens:
            if type(token) is not int or not 0 <= token < self.vocab_size:
                raise InputError(f"{what} holds {token!r:.40}. Use token ids from 0 to {self.vocab_size - 1}.")
        return list(tokens)


def request_maker(
    source: Source, spec: ModelSpec, tokenizer_name: str | None = None, chat_template: str | None = None
) -> RequestMaker:
    """Builds the model's RequestMaker.

    As in transformers, config.json's EOS counts only if generation_config.json names none. The tokenizer's always does.
    """
    tokenizer = Tokenizer.load(Source(str(Path(tokenizer_name).expanduser())) if tokenizer_name else source)
    if tokenizer_name and tokenizer is None:
        raise InputError(f"tokenizer={tokenizer_name} has no vocabulary. Name a folder or a hub id that has one.")
    if chat_template:
        if tokenizer is None:
            raise InputError("chat_template needs a tokenizer, and this model has none. Name one with tokenizer=.")
        is_text = "{{" in chat_template or "{%" in chat_template
        tokenizer.hf.chat_template = chat_template if is_text else read_text(Path(chat_template).expanduser())
    generation = source.read_json("generation_config.json")
    config = source.read_json("config.json")
    named = [generation.get("eos_token_id")]
    if named[0] in (None, []):
        named = [each.get("eos_token_id") for each in (config, config.get("text_config") or {})]
    named.append(tokenizer.hf.eos_token_id if tokenizer else None)
    eos = {token for entry in named for token in (entry if isinstance(entry, list) else [entry])}
    eos_tokens = frozenset(token for token in eos if token is not None and 0 <= token < spec.vocab_size)
    return RequestMaker(tokenizer, params.model_defaults(generation), eos_tokens, spec.vocab_size, spec.context)
