"""The loop of every rank but the driver. A worker runs its stage on each packet, and makes no decisions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spd.comm.transport import Transport
from spd.comm.watchdog import Step
from spd.engine.planning.topology import (
    STOP,
    Call,
    Coordinate,
    Rows,
    Stale,
    Topology,
    is_call,
    read_message,
    value_message,
)
from spd.stages.execution.keeper import Keeper
from spd.stages.execution.stage import Stage
from spd.stages.loading.loader import LoadedModel
from spd.stages.packet import Packet


@dataclass
class Worker:
    coordinate: Coordinate
    topology: Topology
    stage: Stage
    target: LoadedModel
    transport: Transport
    step: Step

    def __post_init__(self) -> None:
        self._before, self._after = (self.topology.worker_beside(self.coordinate, step) for step in (-1, 1))
        self.keeper, topology, (stage, shard) = Keeper(self.target, self.stage), self.topology, self.coordinate
        self.is_follower = topology.groups[stage][shard] in topology.followers
        self._teller = topology.driver if self._before is None or self.is_follower else self._before
        self._next = None if self._after in topology.followers else self._after
        self._to_driver = topology.to_driver[stage] if shard == topology.lead else 0
        self.levels = self.target.activations(1, 1).zero_()  # the latest packet's

    def serve(self) -> Iterator[Any]:
        """Runs packets until the driver sends STOP, and yields each value that the driver shares with all ranks."""
        while (content := self.step_once()) is not STOP:
            if not isinstance(content, Packet | Call | Stale | Rows):
                yield content

    def step_once(self) -> Any:
        """Takes one message and passes it on. Returns its content, after running it if it is a packet."""
        message = self.transport.take(self._teller)
        if is_call(message):
            return self._answer(message)
        self._pass_on(message)
        if message == STOP:
            return STOP
        content = read_message(message)
        if isinstance(content, Packet):
            with torch.inference_mode():
                self._run(content)
        elif isinstance(content, Stale | Rows):
            self._follow(content)
        return content

    def _pass_on(self, message: bytes) -> None:
        if self._next is not None:
            self.transport.post(self._next, message)

    def _answer(self, message: bytes) -> Call:
        call: Call = read_message(message)
        if not call.in_turn:
            self._pass_on(message)
        self.transport.post(self.topology.driver, value_message(self.keeper.call(call.name, call.argument)))
        if call.in_turn:
            self._pass_on(message)
        return call

    @torch.inference_mode()
    def _follow(self, order: Stale | Rows) -> None:
        """The LM head runs eagerly. On a card it is queued while the stage still runs."""
        if isinstance(order, Stale):
            self._receive(order.packet)
        with self.step:
            if isinstance(order, Stale):
                self.stage.skip(order.packet)
            else:
                self.target.lm_head(self.levels[-1][self.target.backend.upload(order.indices)])

    def _receive(self, packet: Packet) -> Tensor | None:
        if self._before is None:
            return None
        hidden = self.stage.runner.input(packet.size)
        self.transport.exchange(receives=[(self._before, hidden)])
        return hidden

    def _run(self, packet: Packet) -> None:
        hidden = self._receive(packet)
        with self.step:
            levels = self.stage(packet, hidden)
        if self.is_follower:
            self.levels = levels
        sends: list[tuple[int, Tensor]] = []
        if self._after is not None:
            sends.append((self._after, levels[-1]))
        if count := self._to_driver:
            sends.append((self.topology.driver, levels[:count].contiguous()))
        self.transport.exchange(sends=sends)
