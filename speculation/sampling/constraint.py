"""Which tokens may come next: a grammar, a list of allowed tokens, banned sequences of tokens, and a thinking budget.

What is allowed depends only on the tokens before, so a row gets the same mask whether they were drafts or not.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from threading import Lock
from time import thread_time
from typing import TYPE_CHECKING

from spd.speculation.sampling.thinking import Budget, Thought

if TYPE_CHECKING:
    from llguidance import LLMatcher

# A request's budget of CPU time: each of its masks earns MASK_SECONDS, of which it can save up to SAVED_SECONDS.
MASK_SECONDS, SAVED_SECONDS = 0.025, 0.5
TOO_SLOW = (
    f"its masks take more than the limit of {MASK_SECONDS * 1000:.0f} ms each, as those of an ambiguous grammar or "
    "of very long repetitions do"
)


def bits(tokens: Iterable[int], vocabulary: int) -> int:
    """Returns the integer in which bit t is set for each token t."""
    flags = bytearray(mask_bytes(vocabulary))
    for token in tokens:
        flags[token >> 3] |= 1 << (token & 7)
    return int.from_bytes(flags, "little")


def mask_bytes(vocabulary: int) -> int:
    return (vocabulary + 7) // 8


@dataclass(eq=False)
class Grammar:
    """A compiled grammar, which requests share. So do all copies of its matcher one lexer, which grows with use."""

    matcher: "LLMatcher"  # at the start, and only to be copied
    lock: Lock = field(default_factory=Lock)  # A copy may be used only with it.
    seconds: float = 0.0  # the CPU time of all its masks so far
    has_failed: bool = False  # A lexer that has passed one of llguidance's limits fails in every copy.


@dataclass
class Rules:
    """A request's constraints. Its sequences share them."""

    vocabulary: int
    grammar: Grammar | None = None
    allowed: int | None = None  # as `bits` gives them
    banned: dict[tuple[int, ...], int] = field(default_factory=dict)  # the last tokens -> those that may not follow
    ends: frozenset[int] = frozenset()  # the tokens that end a sequence
    first_end: float = 0  # An end is allowed before this many tokens only if nothing else is.
    budget: Budget | None = None

    def __post_init__(self) -> None:
        self.banned_lengths = sorted({len(before) for before in self.banned})
        self.end_bits = bits(self.ends, self.vocabulary)
        self.every_token = ((1 << self.vocabulary) - 1).to_bytes(mask_bytes(self.vocabulary), "little")
        # If this is set, it is asked for masks, and may leave one for later. See `engine/core/masks.py`.
        self.compute_apart: Callable[[State], None] | None = None
        self.is_slow = False
        self.saved_seconds, self._recent_seconds = SAVED_SECONDS, 0.0

    @property
    def grammar_in_use(self) -> bool:
        return self.grammar is not None and self.grammar.lock.locked()

    def charge(self, seconds: float) -> None:
        self.saved_seconds = min(SAVED_SECONDS, self.saved_seconds + MASK_SECONDS - seconds)
        self._recent_seconds += seconds

    def take_seconds(self) -> float:
        """Returns the time that masks have taken since the last call."""
        seconds, self._recent_seconds = self._recent_seconds, 0.0
        return seconds


class State:
    """Where a sequence stands after some tokens. The states form a tree, which mirrors that of the drafts."""

    __slots__ = (
        "_is_borrowed",
        "_matcher",
        "_thought",
        "_token",
        "children",
        "error",
        "length",
        "mask",
        "recent",
        "rules",
    )

    def __init__(self, rules: Rules, parent: "State | None" = None, token: int = 0, is_last_child: bool = False):
        """The state follows `parent` by `token`. The last child takes over the parent's matcher, and others copy it."""
        self.rules, self._token, self._is_borrowed = rules, token, not is_last_child
        self._matcher: LLMatcher | None = parent._matcher if parent else None
        if rules.grammar and not parent:
            self._matcher = rules.grammar.matcher
        self.length: int = parent.length + 1 if parent else 0  # how many tokens were generated
        self.recent: tuple[int, ...] = ()  # the last few of them
        if parent and rules.banned and rules.banned_lengths[-1]:
            self.recent = (*parent.recent, token)[-rules.banned_lengths[-1] :]
        self._thought: Thought | None = None
        if budget := rules.budget:
            self._thought = budget.after(parent._thought, token) if parent and parent._thought else budget.start
        self.children: dict[int, State] = {}
        # Bit t % 8 of byte t // 8 is set if token t may follow. It is empty if none may, and None until it is computed.
        self.mask: bytes | None = None
        self.error = ""  # why no token can follow

    def compute(self) -> None:
        """Sets `mask`, on any thread. llguidance releases the GIL for it."""
        rules = self.rules
        with rules.grammar.lock if rules.grammar else nullcontext():
            if self.mask is None and rules.saved_seconds < 0:
                self.error, self.mask = TOO_SLOW, b""
            elif self.mask is None:
                self.mask = self._compute_mask()

    def has_mask(self) -> bool:
        """Asks for the mask, and returns whether it is there by now."""
        if self.mask is None:
            (self.rules.compute_apart or State.compute)(self)
        return self.mask is not None

    @property
    def restricts(self) -> bool:
        return bool(self.mask) and self.mask is not self.rules.every_token

    @property
    def forced(self) -> int | None:
        """The token that must follow, if there is only one."""
        rest = (self.mask or b"").rstrip(b"\0") if self.restricts else b""
        if rest and rest[-1].bit_count() == 1 and len(rest.lstrip(b"\0")) == 1:
            return 8 * (len(rest) - 1) + rest[-1].bit_length() - 1
        return None

    def allows(self, token: int) -> bool:
        mask = self.mask or b""
        return token >> 3 < len(mask) and mask[token >> 3] >> (token & 7) & 1 == 1

    def after(self, token: int) -> "State | None":
        """Returns None if the token may not follow, or ends the sequence. This state must have its mask."""
        if token not in self.children:
            if token in self.rules.ends or not self.allows(token):
                return None
            self.children[token] = State(self.rules, self, token)
        return self.children[token]

    def _compute_mask(self) -> bytes:
        rules, size = self.rules, mask_bytes(self.rules.vocabulary)
        mask = b""
        if self._matcher and rules.grammar:
            start = thread_time()
            self._matcher = matcher = self._matcher.deep_copy() if self._is_borrowed else self._matcher
            if self.length:
                matcher.consume_token(self._token)
            mask = matcher.compute_bitmask()[:size]
            rules.charge(seconds := thread_time() - start)
            rules.grammar.seconds += seconds
            if matcher.is_error():
                self.error, rules.grammar.has_failed = matcher.get_error().partition("\n")[0], True
                return b""
        mask = mask or rules.every_token
        closing = rules.budget.forced(self._thought) if rules.budget and self._thought else None
        # A grammar may first want the rest of a character.
        if closing is not None and int.from_bytes(mask, "little") >> closing & 1:
            return (1 << closing).to_bytes(size, "little")
        if rules.allowed is None and not rules.banned and self.length >= rules.first_end:
            return mask
        allowed = int.from_bytes(mask, "little")
        if rules.allowed is not None:
            allowed &= rules.allowed
        for length in rules.banned_lengths:
            if length <= len(self.recent) and (banned := rules.banned.get(self.recent[len(self.recent) - length :])):
                allowed &= ~banned
        if self.length < rules.first_end:
            allowed = allowed & ~rules.end_bits or allowed
        if not allowed:
            self.error = "each token that one of them allows is ruled out by another"
        return allowed.to_bytes(size, "little") if allowed else b""


class Constraint:
    """One sequence's way through its request's rules."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.error = ""  # why no token could follow the committed ones

    @cached_property
    def root(self) -> State:
        """The state after the committed tokens. It is made on first use, so a sequence that waits takes no memory."""
        return State(self.rules)

    def commit(self, token: int) -> None:
        root = self.root
        if root.mask is None:
            root.compute()
        self.error = root.error
        self.root = root.children.get(token) or State(self.rules, root, token, is_last_child=True)

    def after(self, drafts: Iterable[int]) -> State | None:
        """Returns the state after the committed tokens and these drafts, with its mask.

        It returns None if no token can be wanted there, or if the mask is late.
        """
        state = self.root
        for token in drafts:
            if not state.has_mask() or (following := state.after(token)) is None:
                return None
            state = following
        return state if state.has_mask() else None
