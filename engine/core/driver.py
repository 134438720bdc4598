"""The loop of the last rank, the driver, which schedules, drafts, samples and verifies for the whole pipeline.

A row is one token of one sequence, and a packet is a batch of rows with their KV cache slots and block tables. A tick
is one step of the pipeline, in which each stage runs at most one packet. In a tick, the driver sends a new packet to
stage 0 and verifies the packet that leaves the last stage, which it sent `stages - 1` ticks earlier.

The driver also runs the last stage, unless `pipeline.dedicated_head` gives it a rank with no layers.
"""

import time
from collections import deque
from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from spd.comm.transport import Transport
from spd.comm.watchdog import Step
from spd.engine.core.scheduler import InFlightPacket, Scheduler
from spd.engine.core.totals import Totals
from spd.engine.core.verification import Verification
from spd.engine.planning.topology import Topology, packet_message
from spd.engine.requests.request import Request, Sequence
from spd.speculation.policies.base import Policy
from spd.speculation.readback import Readback
from spd.speculation.tree import Tree
from spd.stages.loading.loader import Target
from spd.stages.stage import Stage


@dataclass
class Driver:
    topology: Topology
    stage: Stage | None  # the last stage, or None if the head has a dedicated rank
    target: Target
    policy: Policy
    scheduler: Scheduler
    transport: Transport
    step: Step

    def __post_init__(self) -> None:
        self.totals = Totals()
        # On a CPU, reading the target's tokens costs no device sync. The driver can therefore read them before it
        # drafts, and skip the sequences whose drafts are about to be dropped.
        self.verdict_first = self.target.backend.device.type == "cpu" and self.policy.wants_verdicts
        self.drafter = self.policy.drafter  # kept here because the policy may swap in a no-op drafter for a while
        self._sampler = self.target.backend.sampler
        self.ticks = 0
        # During a tick, entry i is the packet that stage i runs, or None if that stage is idle.
        self._in_flight: deque[InFlightPacket | None] = deque([None] * (self.topology.stages - 1))

    @property
    def has_packets_in_flight(self) -> bool:
        return any(self._in_flight)

    @torch.inference_mode()
    def tick(self) -> list[Request]:
        """Sends one packet, drafts, and verifies the oldest packet. Returns the requests that finished."""
        start = time.perf_counter()
        with self.step:
            sent = self.scheduler.next_packet()
        self._in_flight.appendleft(sent)
        if sent:
            self.drafter.sent(sent.rows)
            if self.topology.driver:
                self.transport.post(0, packet_message(sent.packet))
        # This set holds False if any running sequence awaits its first token, and True if any is decoding.
        started = {sequence.generated > 0 for sequence in self.scheduler.running}

        # With or without a dedicated head, the drafter runs while the workers do, and sees only the hidden states that
        # existed when the tick began.
        readback = Readback()
        if self.stage is None:
            self._draft(readback)
        hidden = self._collect(ticks_ago=1 if self.stage else 0)
        oldest = self._in_flight.pop()
        verification = Verification(oldest, self.policy)
        levels = self._verify(oldest, verification, hidden, readback) if oldest else None
        if self.stage and self.verdict_first:
            readback.fetch()
            self._draft(readback, verification.missed())
        elif self.stage:
            self._draft(readback)
        with self.step:
            if oldest and levels is not None:
                self._deliver_taps(self.topology.stages - 1, oldest, levels)
            readback.fetch()
            gained = verification.commit(self.ticks)

        if started == {True}:
            self.policy.record(sent.packet.size if sent else 0, len(gained), verification.accepted)
        self.totals.add_tick(time.perf_counter() - start, False in started, True in started, len(gained))
        finished = self._retire(gained)
        self.ticks += 1
        return finished

    def _collect(self, ticks_ago: int) -> Tensor | None:
        """Receives the workers' outputs from `ticks_ago` ticks back, and passes their taps to the drafter.

        Returns the last worker's hidden states for the oldest packet, or None if there is no such packet or worker.
        """
        arrivals = [
            (rank, sent, self.target.activations(count, sent.packet.size))
            for rank, count in enumerate(self.topology.to_driver)
            if count and (sent := self._in_flight[rank + ticks_ago])
        ]
        self.transport.exchange(receives=[(rank, levels) for rank, _, levels in arrivals])
        for rank, sent, levels in arrivals:
            self._deliver_taps(rank, sent, levels)
        return arrivals[-1][2][-1] if self._in_flight[-1] and arrivals else None

    def _deliver_taps(self, stage: int, sent: InFlightPacket, levels: Tensor) -> None:
        if count := self.topology.tap_count[stage]:
            self.policy.drafter.observe(sent.rows, self.topology.first_tap[stage], levels[:count])

    def _draft(self, readback: Readback, missed: Container[Tree] = ()) -> None:
        with self.step:
            self.policy.beside([tree for tree in self.scheduler.running.values() if tree not in missed], readback)

    def _verify(
        self, sent: InFlightPacket, verification: Verification, hidden: Tensor | None, readback: Readback
    ) -> Tensor | None:
        """Queues the device work for the oldest packet: the last stage, if this rank has it, and then sampling.

        Returns that stage's output as [levels, rows, hidden], or None if the stage did not run here.
        """
        levels = None
        with self.step:
            if self.stage and verification.stale:
                self.stage.skip(sent.packet)
            elif self.stage:
                source = self.policy.extra_rows
                extra = source.extra_rows(verification.nodes, len(self.scheduler.running)) if source else None
                levels = self.stage(sent.packet, hidden, extra)
                hidden = levels[-1]
            if indices := verification.indices:
                assert hidden is not None
                if indices != list(range(sent.packet.size)):
                    hidden = hidden[self.target.backend.upload(indices)]
                verification.queue(self.target.lm_head(hidden), self._sampler, readback)
        return levels

    def _retire(self, gained: list[Sequence]) -> list[Request]:
        finished = []
        for sequence in dict.fromkeys(gained):
            if sequence.finish_reason:
                self.scheduler.release(sequence)
                sequence.request.unfinished -= 1
                if not sequence.request.unfinished:
                    finished.append(sequence.request)
                    self.totals.add_request(sequence.request)
        return finished
