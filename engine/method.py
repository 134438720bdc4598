"""Keeps the first release's `Method` and `Seat` (now `DriverContext`) for programs that still use them.

New code uses `speculation/method.py`.
"""

from typing import cast

from spd.speculation.auto.method import AutoMethod
from spd.speculation.drafter import Arbiter, Drafter
from spd.speculation.method import DriverContext
from spd.speculation.policies.base import Policy
from spd.speculation.policies.overruling import Overruling
from spd.speculation.spd.method import SpdMethod

Seat = DriverContext


class Method(AutoMethod):
    """One class for `none`, `spd`, `lookup` and `auto`, told apart by its `name`."""

    def drafter(self, seat: Seat) -> Drafter:
        kind = AutoMethod if self.name in ("auto", "lookup") else SpdMethod
        return kind.drafter(self, seat)

    def policy(self, drafter: Drafter, seat: Seat) -> Policy:
        policy = super().policy(drafter, seat)
        if getattr(drafter, "arbitrates", False):  # a drafter could be its own arbiter, under any policy
            policy.review = Overruling(cast(Arbiter, drafter))
        return policy

    @property
    def riding_layers(self) -> int:
        return 0

    @property
    def shared_layers(self) -> int:
        return self.riding_layers
