"""The loop of the last rank, the driver, which schedules, drafts, samples and verifies for the whole pipeline.

A row is one token of one sequence, and a packet is a batch of rows with their KV cache slots and block tables. A tick
is one step of the pipeline, in which each stage runs at most one packet. In a tick, the driver sends a new packet to
stage 0 and verifies the packet that leaves the last stage, which it sent `stages - 1` ticks earlier.

The driver also runs the last stage, unless `pipeline.dedicated_head` gives it a rank with no layers.
"""

import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from spd.comm.transport import Transport
from spd.comm.watchdog import Step
from spd.engine.core.gain import Gain
from spd.engine.core.scheduler import InFlightPacket, Scheduler
from spd.engine.core.totals import Totals
from spd.engine.core.verification import Verification
from spd.engine.planning.topology import Topology, packet_message, rows_message
from spd.engine.requests.request import Request, Sequence
from spd.speculation.policy.policy import Policy
from spd.speculation.sampling.choosing import TokenChooser
from spd.speculation.sampling.readback import Readback
from spd.speculation.taps import Taps
from spd.speculation.tree import Tree
from spd.stages.execution.keeper import Keeper
from spd.stages.execution.stage import Stage
from spd.stages.loading.loader import LoadedModel


@dataclass
class Driver:
    topology: Topology
    stage: Stage | None  # the last stage, or None if the head has a dedicated rank
    target: LoadedModel
    policy: Policy
    scheduler: Scheduler
    transport: Transport
    step: Step

    def __post_init__(self) -> None:
        topology, stage, target, policy = self.topology, self.stage, self.target, self.policy
        self.totals, self.keeper = Totals(), Keeper(target, stage)
        self.gain: Gain | None = None  # It needs the times of start-up.
        # On a CPU, reading the target's tokens costs no device sync. The driver can therefore read them before it
        # drafts, and skip the sequences whose drafts are about to be dropped.
        self.syncs_cost_nothing = target.backend.device.type == "cpu"
        sending = [(index, levels) for index, levels in enumerate(topology.to_driver) if levels]
        self._senders = [(topology.groups[index][-1], index, levels) for index, levels in sending]
        # The target's hidden states after its last layer. A dedicated head receives them here.
        self.final = stage.runner.buffers.output if stage else target.activations(1, self.scheduler.max_rows).zero_()
        best = policy.drafter.ranked or (0 if policy.rule.judges_rounds else None)
        most_rows = self.scheduler.most_verified_rows
        self.chooser = TokenChooser(
            target.backend, self.final, target.lm_head, target.spec.vocab_size, most_rows, best=best, checked=True
        )
        if topology.followers:
            self.chooser.run.announce = lambda rows: self._tell_followers(rows_message(rows))
        self.ticks, self._busy_seconds = 0, 0.0
        # During a tick, entry i is the packet that stage i runs, or None if that stage is idle.
        self._in_flight: deque[InFlightPacket | None] = deque([None] * (self.topology.stages - 1))

    @property
    def has_packets_in_flight(self) -> bool:
        return any(self._in_flight)

    def tick(self) -> list[Request]:
        """Sends one packet, drafts, and verifies the oldest packet. Returns the requests that finished."""
        start = time.perf_counter()
        if learner := self.policy.drafter.learner:  # Its time counts in the totals, as part of this tick.
            learner.step(self.scheduler.running.values(), self._busy_seconds)
        with torch.inference_mode():
            return self._tick(start)

    def _tick(self, start: float) -> list[Request]:
        scheduler = self.scheduler
        with self.step:
            sent = scheduler.next_packet()
        self._in_flight.appendleft(sent)
        if sent:
            for entry in self.topology.entries:
                self.transport.post(entry, packet_message(sent.packet))
            if taps := self.policy.drafter.taps:
                taps.sent(sent.rows)
            self.totals.prefill_tokens += sent.prefill_rows
        prefilling = bool(scheduler.unstarted)
        decoding = len(scheduler.running) > len(scheduler.unstarted)

        # With or without a dedicated head, the drafter runs while the workers do, and sees only the hidden states that
        # existed when the tick began.
        readback = Readback()
        if self.stage is None:
            with self.step:
                self._draft(readback)
        hidden = self._collect(ticks_ago=1 if self.stage else 0) if self._senders else None
        oldest = self._in_flight.pop()
        with self.step:
            verification = Verification(oldest, self.policy)
            levels = self._verify(oldest, verification, hidden, readback) if oldest else None
            if self.stage and self.syncs_cost_nothing and self.policy.drafts_beside:
                readback.fetch()
                self._draft(readback, verification.missed())
            elif self.stage:
                self._draft(readback)
            if oldest and levels is not None and (taps := self.policy.listener.taps):
                self._store_own_taps(taps, oldest.rows, levels)
            readback.fetch()
            self.transport.check()
            gained = verification.commit(self.ticks)
            if oldest:
                scheduler.verified(oldest)

        seconds = time.perf_counter() - start
        if prefilling:
            scheduler.unstarted.difference_update(gained)
        elif decoding:
            rows = sent.packet.size if sent else 0
            self.policy.record(rows, len(gained), verification.drafted, verification.accepted)
            if self.gain and scheduler.running:
                self.gain.add_tick(seconds, len(scheduler.running), len(gained))
        self._busy_seconds += seconds
        self.totals.add_tick(seconds, prefilling, decoding, len(gained))
        self.ticks += 1
        ended = [sequence for sequence in gained if sequence.finish_reason]
        return self._retire(ended) if ended else []

    def _collect(self, ticks_ago: int) -> Tensor | None:
        """Receives the workers' outputs from `ticks_ago` ticks back, and passes their taps to the drafter.

        Returns the last worker's hidden states for the oldest packet, or None if there is no such packet.
        """
        taps, topology = self.policy.listener.taps, self.topology
        receives: list[tuple[int, Tensor]] = []
        arrivals = []
        for rank, stage, levels in self._senders:
            if sent := self._in_flight[stage + ticks_ago]:
                size, first_tap, count = sent.packet.size, topology.first_tap[stage], topology.tap_count[stage]
                # A single level is received where it is read. Several come as one transfer, and are then copied there.
                if not count:
                    hidden = place = self.stage.runner.input(size) if self.stage else self.final[0, :size]
                elif levels == 1 and taps:
                    hidden = place = taps.destination(sent.rows, first_tap)
                else:
                    place = self.target.activations(levels, size)
                    hidden = place[-1]
                    arrivals.append((sent.rows, first_tap, place[:count]))
                receives.append((rank, place))
        self.transport.exchange(receives=receives)
        if taps:
            for arrival in arrivals:
                taps.store(*arrival)
        return hidden if self._in_flight[-1] else None

    def _store_own_taps(self, taps: Taps, rows: slice, levels: Tensor) -> None:
        if count := self.topology.tap_count[-1]:
            taps.store(rows, self.topology.first_tap[-1], levels if count == levels.shape[0] else levels[:count])

    def _draft(self, readback: Readback, missed: Collection[Tree] = ()) -> None:
        trees = self.scheduler.running.values()
        self.policy.beside([tree for tree in trees if tree not in missed] if missed else [*trees], readback)

    def _verify(
        self, sent: InFlightPacket, verification: Verification, hidden: Tensor | None, readback: Readback
    ) -> Tensor | None:
        """Queues the device work for the oldest packet: the last stage, if this rank has it, and then sampling.

        Returns that stage's output as [levels, rows, hidden], or None if the stage did not run here.
        """
        if self.stage is None:
            if self.topology.tap_count[-1] and hidden is not None:
                self.final[0, : sent.packet.size] = hidden
            verification.queue(self.final, self.chooser, readback)
            return None
        if self.topology.followers:
            self._tell_followers(packet_message(sent.packet, verification.stale))
        if verification.stale:
            self.stage.skip(sent.packet)
            return None
        extra_rows = self.policy.drafter.extra_rows
        extra = extra_rows(verification.nodes(), len(self.scheduler.running)) if extra_rows else None
        levels = self.stage(sent.packet, hidden, extra)
        verification.queue(levels, self.chooser, readback)
        return levels

    def broadcast(self, message: bytes) -> None:
        """Sends a message that reaches every other rank."""
        for rank in (*self.topology.entries, *self.topology.followers):
            self.transport.post(rank, message)

    def _tell_followers(self, message: bytes) -> None:
        for rank in self.topology.followers if self.target.shards.is_live else ():
            self.transport.post(rank, message)

    def confirm(self) -> None:
        """Marks what the running sequences have generated so far as safe to save. It raises if a rank has failed."""
        self.transport.check(thorough=True)
        for sequence in self.scheduler.running:
            sequence.confirmed = sequence.progress()

    def _retire(self, ended: list[Sequence]) -> list[Request]:
        self.transport.check(thorough=True)
        finished = []
        for sequence in dict.fromkeys(ended):
            with self.step:
                self.scheduler.release(sequence)
            sequence.confirmed = sequence.progress()
            sequence.request.unfinished -= 1
            for other in sequence.request.sequences if sequence.request.error else ():
                if not other.finish_reason:  # The request has failed, so its other samples are of no use.
                    self.scheduler.abort(other)
                    other.finish_reason = "error"
                    sequence.request.unfinished -= 1
            if not sequence.request.unfinished:
                finished.append(sequence.request)
                self.totals.add_request(sequence.request)
        return finished
