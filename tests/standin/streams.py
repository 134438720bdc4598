"""Streams, events and graphs. A stream is a queue, and nothing in it runs until something waits for it.

So a program that reads a result, or reuses a buffer, without the wait that it owes gets wrong data every time.
"""

import threading
import time
import weakref
from collections import Counter, deque
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch

from tests.standin.memory import CudaFault, Pool, card_at, cards, spoil

DEPTH = 1024  # A launch blocks the host while this many are queued.
_running = threading.RLock()
_streams = weakref.WeakSet()
_defaults = {}


class _Local(threading.local):
    def __init__(self):
        self.streams = {}  # the thread's current stream on each card, unless that is the default one
        self.graph = None  # the one that it is capturing
        self.counts = Counter()


_local = _Local()


def reset():
    _local.__init__()
    _streams.clear()
    _defaults.clear()
    _defaults.update({card: Stream(card.index) for card in cards})


def counts():
    """How often the calling thread has done each kind of thing outside captures: sync, launch, replay, upload, ..."""
    return _local.counts


def count(kind):
    if not _local.graph:
        _local.counts[kind] += 1


def refuse_in_capture(what):
    if _local.graph:
        raise CudaFault(f"{what} while a graph is captured")


def current(card):
    return _local.streams.get(card) or _defaults[card]


@dataclass
class Mark:
    """A place in a stream. As a step of another stream, it makes that one wait."""

    stream: "Stream"
    place: int

    @property
    def is_reached(self):
        return self.stream.done >= self.place

    def __call__(self):
        self.stream.run(lambda _: not self.is_reached)


class Stream:
    def __init__(self, device=None):
        self.card, self.graph = card_at(device), None
        self._steps, self._queued, self.done = deque(), 0, 0
        self._queueing, self.unwaited = threading.Lock(), 0  # the groups of transfers that it has not waited for
        _streams.add(self)

    def note_collective(self):
        if self.graph:
            self.graph.has_collective = True
        elif self.unwaited:
            raise CudaFault("a collective may run beside a transfer, and the two communicators may deadlock")

    def queue(self, step, blocks=()):
        """`blocks` is the device memory that the step uses."""
        if self.graph:
            self.graph.steps.append(step)
            self.graph.blocks.update(blocks)
            return
        with self._queueing:
            self._steps.append(step)
            self._queued += 1
        if len(self._steps) > DEPTH:
            Mark(self, self._queued - DEPTH // 2)()

    def mark(self):
        return Mark(self, self._queued)

    def run(self, goes_on):
        """Runs steps for as long as `goes_on(step)`. A step stays at the head while it runs, since it may call this."""
        if not self._steps:
            return
        with _running, torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.inference_mode():
            while self._steps and goes_on(self._steps[0]):
                try:
                    self._steps[0]()
                finally:
                    self._steps.popleft()
                    self.done += 1

    def run_ahead(self):
        """Runs as far as the stream can without another one."""
        self.run(lambda step: not isinstance(step, Mark) or step.is_reached)

    def wait_stream(self, other):
        self.queue(other.mark())

    def wait_event(self, event):
        self.queue(event.mark)

    def synchronize(self, why="a stream's sync"):
        _wait_on_host(why, [self.mark()])


def _wait_on_host(why, marks):
    refuse_in_capture(why)
    count("sync")
    for mark in marks:
        mark()


def synchronize(device=None):
    _wait_on_host("a device's sync", [stream.mark() for stream in list(_streams) if stream.card is card_at(device)])


class Event:
    def __init__(self, enable_timing=False):
        self.mark = None

    def record(self, stream=None):
        stream = stream or current(card_at())
        stream.queue(lambda: setattr(self, "_time", time.perf_counter()))
        self.mark = stream.mark()

    def synchronize(self):
        _wait_on_host("an event's sync", [self.mark] if self.mark else [])

    def elapsed_time(self, end):
        if not end.mark.is_reached:
            raise CudaFault("an event's time is read before the event has happened")
        return 1e3 * (end._time - self._time)


@contextmanager
def using(stream):
    before = dict(_local.streams)
    _local.streams[stream.card] = stream
    try:
        yield
    finally:
        _local.streams = before


class Graph:
    """The steps that were queued in a capture. They did not run then, and no Python of the program's runs again."""

    def __init__(self):
        self.steps, self.blocks = [], set()
        self.has_collective = False

    def replay(self):
        if any(block.is_freed and block.size and block.pool is not self.pool for block in self.blocks):
            raise CudaFault("a graph is replayed on memory that has been freed since its capture")
        count("replay")
        if self.has_collective:
            current(self.card).note_collective()
        # The graphs of a pool share its memory, so one's temporaries may lie where another left its result.
        others = [block for graph in self.pool.graphs if graph is not self for block in graph.results]
        results, steps = [block.backing for block in others if not block.is_freed], self.steps

        def run():
            for storage in results:
                spoil(storage)
            for step in steps:
                step()

        current(self.card).queue(run)


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    stream, pool = stream or Stream(), pool or Pool()
    synchronize()
    torch.cuda.empty_cache()
    if pool.graphs is not None and not pool.graphs:
        raise CudaFault("a pool's handle is used after the pool was freed with its last graph")
    if stream.card is not card_at():
        raise CudaFault("a capture's stream is not on the current card")
    pool.graphs = pool.graphs or weakref.WeakSet()
    pool.graphs.add(graph)
    graph.pool, graph.card, graph.results = pool, stream.card, []
    _local.graph = stream.graph = graph
    try:
        with using(stream):
            yield
    finally:
        _local.graph = stream.graph = None
    graph.results = [block for block in graph.blocks if block.pool is pool and not block.is_freed]


def patches():
    yield patch.multiple(
        torch.cuda,
        Stream=Stream,
        Event=Event,
        CUDAGraph=Graph,
        graph=capture,
        graph_pool_handle=Pool,
        stream=using,
        synchronize=synchronize,
        current_stream=lambda device=None: current(card_at(device)),
        is_current_stream_capturing=lambda: bool(_local.graph),
    )
