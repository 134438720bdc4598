"""A request, its sequences while they are generated, and its result."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import add
from typing import Any, NamedTuple

from spd.engine.requests import size
from spd.engine.requests.detokenizer import TextStream
from spd.engine.requests.logprobs import UNSCORED, as_entry
from spd.engine.requests.repetition import LoopGuard
from spd.engine.requests.replies import ReplyReader
from spd.speculation.sampling.constraint import Constraint, Rules
from spd.speculation.sampling.sampler import Sampler, digest
from spd.speculation.tree import Tree

COUNTS = ("ticks", "drafted", "accepted", "kept_mismatches")


@dataclass
class Choice:
    text: str
    token_ids: list[int]
    finish_reason: str  # "stop", "length", "repetition" or "abort", or "error" if the result has one
    logprobs: list[dict[str, Any]] | None = None
    # The parts of a text that has reasoning or tool calls. `content` is what remains, and is None if that is all of it.
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    content: str | None = None
    stop_reason: str | int | None = None  # the stop string or the entry of `stop_token_ids` that ended it


@dataclass
class Result:
    """At the top level, the fields of a `Choice` are the first sequence's."""

    id: Any
    choices: list[Choice]
    usage: dict[str, int]
    stats: dict[str, int]
    prompt_logprobs: list[dict[str, Any] | None] | None = None  # The first token has None.
    error: str | None = None

    @classmethod
    def joined(cls, results: "list[Result]") -> "Result":
        """Returns one result with the choices of all, and the sums of their counts."""
        first = results[0]
        usage = {name: sum(each.usage[name] for each in results) for name in first.usage}
        stats = {name: sum(each.stats[name] for each in results) for name in first.stats}
        choices = [choice for each in results for choice in each.choices]
        return cls(first.id, choices, usage, stats)

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> str:
        return self.choices[0].finish_reason

    @property
    def stop_reason(self) -> str | int | None:
        return self.choices[0].stop_reason

    @property
    def logprobs(self) -> list[dict[str, Any]] | None:
        return self.choices[0].logprobs

    @property
    def reasoning(self) -> str | None:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[dict[str, Any]] | None:
        return self.choices[0].tool_calls

    @property
    def content(self) -> str:
        """The text without its reasoning and tool calls."""
        return self.text if self.choices[0].content is None else self.choices[0].content


@dataclass(eq=False)
class Request:
    id: Any
    prompt: list[int]
    settings: dict[str, Any]  # every sampling setting
    stop_tokens: frozenset[int]
    max_length: int  # the most tokens in the prompt and the output together
    decode: Callable[..., str] | None = None
    open_text: Callable[[], TextStream] | None = None  # makes a sequence's stream, if the model has a tokenizer
    lossless: bool = True
    error: str | None = None  # why it failed while it ran
    is_refused: bool = False  # whether its own settings were the cause
    attached_bytes: int = 0  # roughly what its owner keeps in memory with it, such as a job line's metadata
    first_sample: int = 0  # the number of its first sequence, which is mixed into the seed
    is_counted: bool = True  # whether the totals count it as a request; a job counts its lines in their place
    rules: Rules | None = None
    reply_form: dict[str, Any] | None = None  # what a ReplyReader needs, if answers may reason or call tools
    cache_salt: str = ""  # Requests with different salts share no cached prefix, and no guesses of the lookup.
    most_size: int = size.MOST_SIZE
    stop_reasons: dict[int, str | int] = field(default_factory=dict)  # for the stop tokens that the user has named
    sequences: list["Sequence"] = field(init=False)

    def __post_init__(self) -> None:
        seed = secrets.randbits(64) if self.settings["seed"] is None else self.settings["seed"]
        self.prompt_set = frozenset(self.prompt if self.settings["repetition_penalty"] != 1 else ())
        self.bias = {int(token): bias for token, bias in self.settings["logit_bias"].items()}
        self.sequences = [Sequence(self, digest(seed, self.first_sample + i)) for i in range(self.settings["n"])]
        self.unfinished = len(self.sequences)
        self.prompt_logprobs: list[bytes] | None = None if self.settings["prompt_logprobs"] is None else [UNSCORED]
        self.size = size.prompt_size(len(self.prompt), self.settings)
        self._kept: Result | None = None  # the bare result, once the prompt is forgotten
        self.token_size = size.token_size(self.settings["logprobs"])

    @property
    def cached_tokens(self) -> int:
        """The prompt tokens that were not computed for the first sequence. The prompt counts once, as in `usage`."""
        return min(self.sequences[0].cached or 0, len(self.prompt))

    def result(self) -> Result:
        result = self.bare_result()
        choices = [
            replace(choice, logprobs=None if sequence.logprobs is None else list(map(as_entry, sequence.logprobs)))
            for choice, sequence in zip(result.choices, self.sequences, strict=True)
        ]
        return replace(result, choices=choices, prompt_logprobs=list(map(as_entry, self.prompt_logprobs or ())) or None)

    def forget_prompt(self) -> None:
        """Frees all that grows with the prompt, of a request that has finished. It keeps its result."""
        self._kept = self.bare_result()
        for sequence in self.sequences:
            sequence.tokens, sequence.keys, sequence.stream = sequence.tokens[len(self.prompt) :], [], None
            sequence.sampler.prompt_tokens = frozenset()
        self.prompt, self.prompt_set, self.reply_form, self.open_text = [], frozenset(), None, None

    def bare_result(self) -> Result:
        """Returns the result without its logprobs, which take far more memory there than here."""
        if self._kept:
            return self._kept
        choices = [sequence.choice() for sequence in self.sequences]
        usage = {"prompt_tokens": len(self.prompt), "completion_tokens": sum(len(c.token_ids) for c in choices)}
        usage["cached_tokens"] = self.cached_tokens
        counts = zip(*(sequence.progress().counts for sequence in self.sequences), strict=True)
        stats = dict(zip(COUNTS, map(sum, counts), strict=True))
        if self.lossless:
            del stats["kept_mismatches"]
        return Result(self.id, choices, usage, stats, error=self.error)


class Progress(NamedTuple):
    """How far a sequence has come."""

    tokens: int = 0  # generated ones
    counts: tuple[int, ...] = (0,) * len(COUNTS)
    is_finished: bool = False


class Sequence:
    """The generation state of one of a request's `n` sequences."""

    def __init__(self, request: Request, key: int) -> None:
        settings = request.settings
        self.request = request
        self.tokens = list(request.prompt)
        self.sampler = Sampler(
            key=key,
            temperature=settings["temperature"],
            top_k=settings["top_k"],
            top_p=settings["top_p"],
            min_p=settings["min_p"],
            repetition_penalty=settings["repetition_penalty"],
            presence_penalty=settings["presence_penalty"],
            frequency_penalty=settings["frequency_penalty"],
            stop_tokens=request.stop_tokens,
            first_stop_position=len(request.prompt) + settings["min_tokens"],
            prompt_tokens=request.prompt_set,
            bias=request.bias,
            constraint=Constraint(request.rules) if request.rules else None,
        )
        self.stream = request.open_text() if request.open_text else None
        self.logprobs: list[bytes] | None = None if settings["logprobs"] is None else []  # packed, for each token
        self.has_started = False  # whether it has its first token
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self._guard: LoopGuard | None = None  # It is made on first use, so a sequence that waits takes no memory.
        self.first_tick = self.ticks = self.drafted = self.accepted = self.preemptions = 0
        self.passes = 0  # the packets that gave this sequence tokens, not counting the one with its first token
        self.kept_mismatches = 0  # the drafts that a lossy method kept although the target chose another token

        self.tree: Tree | None = None  # set only while the sequence holds KV cache blocks
        self.keys: list[bytes] = []  # those of its whole blocks in the prefix cache, as far as they were needed
        self.cached: int | None = None  # how many tokens the prefix cache had when it was first admitted
        self.restored = Progress()  # what an earlier run did; `ticks` and the other counts above are this run's
        self.confirmed = Progress()  # what is known to have been computed before any rank failed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def is_scoring(self) -> bool:
        """Whether its prefill has yet to give the request's prompt logprobs. Only the first sequence's does."""
        request, entries = self.request, self.request.prompt_logprobs
        return entries is not None and len(entries) < len(request.prompt) and self is request.sequences[0]

    @property
    def first_needed(self) -> int:
        """The first position whose logits are needed. Only those before it may come from the prefix cache."""
        return len(self.request.prompt_logprobs or () if self.is_scoring else self.tokens) - 1

    def progress(self) -> Progress:
        own = self.ticks, self.drafted, self.accepted, self.kept_mismatches
        return Progress(self.generated, tuple(map(add, own, self.restored.counts)), bool(self.finish_reason))

    def restore(self, tokens: list[int], logprobs: list[bytes], counts: tuple[int, ...]) -> None:
        """Takes up what an earlier run generated, before the request is added. That may finish the sequence."""
        if len(self.tokens) == self.request.max_length:
            self.finish_reason = "length"
        for token in tokens:
            # An earlier release may have allowed a token that this grammar does not. The answer goes on from there.
            state = self.sampler.constraint.after(()) if self.sampler.constraint else None
            if self.finish_reason or (state and state.mask and not state.allows(token)):
                break
            self.tokens.append(token)
            self.sampler.count(token)
            self._check_for_stop()
        if self.logprobs is not None:
            self.logprobs += logprobs[: self.generated]
        self.restored = self.confirmed = Progress(self.generated, counts, bool(self.finish_reason))
        self.request.unfinished -= bool(self.finish_reason)

    def admitted(self, tree: Tree) -> None:
        self.tree = tree
        if self.cached is None:
            self.cached = tree.table.cached

    def committed(self, tick: int) -> None:
        """Updates the tick count, the text and the finish reason, after a token has been appended to `tokens`."""
        if not self.has_started:
            self.has_started, self.first_tick = True, tick
        self.ticks = tick - self.first_tick
        self._check_for_stop()

    def _check_for_stop(self) -> None:
        request, stream, token, length = self.request, self.stream, self.tokens[-1], len(self.tokens)
        constraint = self.sampler.constraint
        request.size += request.token_size
        if constraint and constraint.error:
            self._refuse(
                f"The constraints allow no token after {self.generated - 1} tokens: {constraint.error}. Loosen them."
            )
        elif request.size > request.most_size:
            self._refuse(size.too_large("has grown"))
        elif token in request.stop_tokens or (request.rules and token in request.rules.ends):
            self.finish_reason, self.stop_reason = "stop", request.stop_reasons.get(token)
            if stream and request.settings["include_stop_str_in_output"]:
                stream.push(token, may_stop=False)
        elif stream and stream.push(token, length > self.sampler.first_stop_position):
            self.finish_reason, self.stop_reason = "stop", stream.stop
        elif request.settings["repetition_detection"] and self._loops(token):
            self.finish_reason = "repetition"
        elif length >= request.max_length:
            self.finish_reason = "length"
        else:
            return
        # A request may have thousands of sequences, which wait for the last one.
        self.sampler.penalties = self.sampler.constraint = self._guard = None
        if stream:
            stream.close()

    def _loops(self, token: int) -> bool:
        self._guard = self._guard or LoopGuard(**self.request.settings["repetition_detection"])
        return self._guard.push(token) and len(self.tokens) >= self.sampler.first_stop_position

    def _refuse(self, reason: str) -> None:
        self.finish_reason, self.request.error, self.request.is_refused = "error", reason, True

    def fail_on_logits(self, tokens: int) -> None:
        self.finish_reason = "error"
        self.request.error = (
            f"The model's logits are not finite (NaN or infinite) after {tokens} tokens. Its weights are "
            "damaged, or its dtype overflows: fetch the model again, or use dtype=bfloat16 or float32."
        )

    def reply_reader(self) -> ReplyReader | None:
        form = self.request.reply_form
        return ReplyReader(form, digest(self.sampler.key, len(self.request.prompt))) if form else None

    def choice(self) -> Choice:
        assert self.finish_reason
        text = self.stream.text if self.stream else ""
        choice = Choice(text, self.tokens[len(self.request.prompt) :], self.finish_reason, stop_reason=self.stop_reason)
        if (reader := self.reply_reader()) and (reply := reader.read(text, self.finish_reason)).content != text:
            choice.reasoning, choice.tool_calls = reply.reasoning or None, reply.tool_calls or None
            choice.content = reply.content
        return choice
