"""`thinking_token_budget`: follows an answer's reasoning, and says which token must close it.

The marks are looked for in the tokens' bytes, because a model may spell one in several ways.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

Phase = Enum("Phase", "BEFORE INSIDE AFTER")


class Thought(NamedTuple):
    phase: Phase
    spent: int = 0  # the tokens of reasoning so far
    text: bytes = b""  # the end of the phase's text, as far as a mark could have begun in it
    closed: int = 0  # how many of the closing's tokens the answer ends in


@dataclass
class Budget:
    tokens: int
    opening: bytes
    closing: bytes
    closing_tokens: list[int]
    spell: Callable[[int], bytes]
    is_open: bool  # whether the prompt ends inside the reasoning
    reopens: bool  # whether reasoning may begin anywhere, and not only at the answer's start

    @property
    def start(self) -> Thought:
        return Thought(Phase.INSIDE if self.is_open else Phase.BEFORE)

    def after(self, thought: Thought, token: int) -> Thought:
        phase, spent, text, closed = thought
        if phase is Phase.AFTER:
            return thought
        text += self.spell(token)
        if phase is Phase.INSIDE:
            if self.closing in text:
                return Thought(Phase.BEFORE if self.reopens else Phase.AFTER, spent)
            goes_on = token == self.closing_tokens[closed] and closed + 1 < len(self.closing_tokens)
            closed = closed + 1 if goes_on else int(token == self.closing_tokens[0])
            return Thought(phase, spent + 1, text[-len(self.closing) :], closed)
        text = text.lstrip()
        if self.opening in text if self.reopens else text.startswith(self.opening):
            return Thought(Phase.INSIDE, spent)
        may_open = self.reopens or self.opening.startswith(text)
        return Thought(phase, spent, text[-len(self.opening) :]) if may_open else Thought(Phase.AFTER)

    def forced(self, thought: Thought) -> int | None:
        is_over = thought.phase is Phase.INSIDE and thought.spent >= self.tokens
        return self.closing_tokens[thought.closed] if is_over else None
