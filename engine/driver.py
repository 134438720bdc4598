"""The loop of the last rank, which decides everything."""

import time
from collections import deque
from collections.abc import Container, Generator, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from spd.comm.transport import Transport
from spd.comm.watch import Step
from spd.engine.judge import Judgement
from spd.engine.report import Totals
from spd.engine.request import Request, Sample
from spd.engine.scheduler import Flight, Scheduler
from spd.engine.wiring import Wiring, packet_message
from spd.speculation.policy import Policy
from spd.speculation.readback import Readback
from spd.speculation.tree import Tree
from spd.stages.loader import Target
from spd.stages.stage import Stage


@dataclass
class Driver:
    wiring: Wiring
    stage: Stage | None  # the last one, unless the head has a rank to itself
    target: Target
    policy: Policy
    scheduler: Scheduler
    transport: Transport
    step: Step

    def __post_init__(self) -> None:
        self.totals = Totals()
        self.in_tick = False  # stays true if a tick raises: the ranks are then out of step for good
        # A CPU has the verdict without a sync, and so can spare itself a draft that would be dropped.
        self.verdict_first = self.target.backend.device.type == "cpu" and self.policy.wants_verdicts
        self.drafter = self.policy.drafter  # the policy may put a blank one in its place for a while
        self._sampler = self.target.backend.sampler
        self._ticks = 0
        self._flights: deque[Flight | None] = deque([None] * (self.wiring.stages - 1))  # by stage

    def run(self, requests: Iterable[Request]) -> Generator[list[Request], None, None]:
        """Draws requests as there is room. After each tick, yields those that it finished."""
        scheduler, pending = self.scheduler, iter(requests)
        try:
            while True:
                while len(scheduler.waiting) + len(scheduler.running) < scheduler.max_batch:
                    if (request := next(pending, None)) is None:
                        break
                    scheduler.waiting += request.samples
                if not scheduler.waiting and not scheduler.running:
                    return
                yield self.tick()
        finally:
            if not self.in_tick:
                for sample in [*scheduler.waiting, *scheduler.running]:
                    scheduler.abort(sample)
                while any(self._flights):  # no rank is left waiting to send
                    self.tick()

    @torch.inference_mode()
    def tick(self) -> list[Request]:
        self.in_tick, start = True, time.perf_counter()
        with self.step:
            flight = self.scheduler.next_flight()
        self._flights.appendleft(flight)
        if flight:
            self.drafter.sent(flight.rows)
            if self.wiring.driver:
                self.transport.post(0, packet_message(flight.packet))
        started = {sample.generated > 0 for sample in self.scheduler.running}

        # In both placements, the drafter sees what existed when the tick began and runs beside the workers.
        readback = Readback()
        if self.stage is None:
            self._draft(readback)
        hidden = self._collect(ticks_ago=1 if self.stage else 0)
        oldest = self._flights.pop()
        judgement = Judgement(oldest, self.policy.drafter)
        levels = self._verify(oldest, judgement, hidden, readback) if oldest else None
        if self.stage and self.verdict_first:
            readback.fetch()
            self._draft(readback, judgement.missed())
        elif self.stage:
            self._draft(readback)
        with self.step:
            if oldest and levels is not None:
                self._deliver_taps(self.wiring.stages - 1, oldest, levels)
            readback.fetch()
            gained = judgement.commit(self._ticks)

        if started == {True}:
            self.policy.record(flight.packet.size if flight else 0, len(gained), judgement.accepted)
        self.totals.add_tick(time.perf_counter() - start, False in started, True in started, len(gained))
        finished = self._retire(gained)
        self._ticks += 1
        self.in_tick = False
        return finished

    def _collect(self, ticks_ago: int) -> Tensor | None:
        """Receives what the workers made of their packets. Returns the last one's hidden states."""
        arrivals = [
            (rank, flight, self.target.activations(count, flight.packet.size))
            for rank, count in enumerate(self.wiring.to_driver)
            if count and (flight := self._flights[rank + ticks_ago])
        ]
        self.transport.exchange(receives=[(rank, levels) for rank, _, levels in arrivals])
        for rank, flight, levels in arrivals:
            self._deliver_taps(rank, flight, levels)
        return arrivals[-1][2][-1] if self._flights[-1] and arrivals else None

    def _deliver_taps(self, stage: int, flight: Flight, levels: Tensor) -> None:
        if count := self.wiring.tap_count[stage]:
            self.policy.drafter.observe(flight.rows, self.wiring.first_tap[stage], levels[:count])

    def _draft(self, readback: Readback, missed: Container[Tree] = ()) -> None:
        with self.step:
            self.policy.beside([tree for tree in self.scheduler.running.values() if tree not in missed], readback)

    def _verify(self, flight: Flight, judgement: Judgement, hidden: Tensor | None, readback: Readback) -> Tensor | None:
        """Queues the last stage, if it is ours, and the sampling. Returns that stage's output."""
        levels = None
        with self.step:
            if self.stage and judgement.stale:
                self.stage.skip(flight.packet)
            elif self.stage:
                riders = self.drafter.riders(judgement.nodes, len(self.scheduler.running))
                levels = self.stage(flight.packet, hidden, riders)
                hidden = levels[-1]
            if indices := judgement.indices:
                assert hidden is not None
                if indices != list(range(flight.packet.size)):
                    hidden = hidden[self.target.backend.upload(indices)]
                judgement.queue(self.target.lm_head(hidden), self._sampler, readback)
        return levels

    def _retire(self, gained: list[Sample]) -> list[Request]:
        finished = []
        for sample in dict.fromkeys(gained):
            if sample.finish_reason:
                self.scheduler.release(sample)
                sample.request.unfinished -= 1
                if not sample.request.unfinished:
                    finished.append(sample.request)
                    self.totals.add_request(sample.request)
        return finished
