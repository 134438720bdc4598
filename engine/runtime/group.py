"""The group of processes that run a pipeline: spawning them, connecting them, and shutting all down on a failure."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

import spd
from spd.comm.distributed import GlooTransport, NcclTransport
from spd.comm.meeting import own_address
from spd.comm.sockets import SocketTransport
from spd.comm.store import Placement, Store, StoreGone
from spd.comm.transport import PeerLost, RankFailure
from spd.comm.watchdog import Failure, Watchdog, describe_exit
from spd.engine.planning.memory import usable_cores
from spd.stages.errors import GenerationError, InputError

log = logging.getLogger(__name__)

GRACE_SECONDS = 8  # how long the main thread gets to unwind after a failure, before the process is ended


class Interrupted(BaseException):
    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.signal_number = signal_number


class RankGroup:
    """This process's membership in the group.

    `disposable` says that the process exists only to be a rank, and may be ended when the pipeline fails.
    """

    def __init__(
        self,
        store: Store,
        place: Placement,
        timeout: float,
        disposable: bool,
        children: "list[subprocess.Popen[bytes]] | None" = None,
    ) -> None:
        self.store, self.place = store, place
        self.first = 0  # the process rank that runs stage 0; the driver is the rank before it, wrapping around
        self.children = children or []
        self._disposable = disposable
        self.transport: GlooTransport | None = None
        self.before_closing: Callable[[], None] = lambda: None
        self._closed = threading.Event()
        self._announced = False
        # Maps rank to process id, for the peers on the same host that may be killed if they hang.
        self._process_ids: dict[int, int] = {}
        self._gathers = 0
        self.watchdog = Watchdog(store, place, timeout, self._abandon, self._exits)

    @classmethod
    def spawn(cls, size: int, timeout: float, disposable: bool) -> "RankGroup":
        """Starts the other ranks, and makes this process the driver."""
        store = Store.host()
        command = [*python_command("spd.engine.runtime.spawned"), str(store.port), str(size), str(timeout)]
        children = [
            subprocess.Popen([*command, str(rank)], stdin=subprocess.DEVNULL, stdout=2) for rank in range(size - 1)
        ]
        return cls(store, Placement(size - 1, size, size - 1, size), timeout, disposable, children)

    @property
    def is_driver(self) -> bool:
        return (self.place.rank + 1) % self.place.size == self.first

    def elect_driver(self, has_files: bool) -> None:
        """Makes the driver the last rank that can see the job's files, or simply the last rank if none can."""
        able = [rank for rank, has in enumerate(self.gather(has_files)) if has]
        self.first = (able[-1] + 1) % self.place.size if able else 0

    def share(self, key: str, value: Any = None) -> Any:
        """Broadcasts the driver's `value` through the store, and returns it on every rank."""
        if self.is_driver:
            self.store.put(key, value)
        return self.watchdog.wait_for(key)

    def gather(self, value: Any) -> list[Any]:
        """All-gathers through the store: returns every rank's `value`, in rank order."""
        self._gathers += 1
        self.store.put(f"gather/{self._gathers}/{self.place.rank}", [value])
        return [self.watchdog.wait_for(f"gather/{self._gathers}/{rank}")[0] for rank in range(self.place.size)]

    def connect(self, device: torch.device, wanted: str) -> GlooTransport:
        machine = (socket.gethostname(), _process_namespace())
        for rank, (theirs, pid, disposable) in enumerate(self.gather([machine, os.getpid(), self._disposable])):
            if not disposable and self.store.port is not None:
                # A user's program may hold the GIL indefinitely, so missed heartbeats do not mean that it hangs.
                self.watchdog.peers.discard(rank)
            elif tuple(theirs) == machine and rank != self.place.rank:
                self._process_ids[rank] = pid
        if self.place.local_size < self.place.size:
            self.store.address = own_address(self.gather)
        kind = transport_kind(device.type, wanted, self.place)
        store = self.store.apart()  # Gloo and NCCL wait for keys as they connect, which would stop the heartbeats.
        connect: Callable[[], GlooTransport] = partial(GlooTransport, store, self.place)
        if kind is NcclTransport:
            connect = partial(NcclTransport, store, self.place, device)
        elif kind is SocketTransport:
            polls = self.place.size * torch.get_num_threads() <= usable_cores()
            connect = partial(SocketTransport, store, self.place, self.gather, polls)
        self.transport = self.watchdog.outwait(connect)
        self.transport.waiting = self.watchdog.waits
        return self.transport

    def fail(self, error: BaseException) -> BaseException:
        """Reports `error` to the other ranks, shuts down, and returns the exception to raise.

        That exception describes the pipeline's first failure, of which `error` may be only a consequence.
        """
        rank = self.place.rank
        if isinstance(error, PeerLost):
            with suppress(IndexError, subprocess.TimeoutExpired):
                if code := self.children[error.peer].wait(timeout=1):
                    self.watchdog.report(describe_exit(error.peer, code), error.peer)
            if self.store.port is not None and not self.is_driver:
                time.sleep(1)  # let the parent report first, since it knows how its child exited
            failure = self.watchdog.report(str(error), error.peer)
        elif isinstance(error, InputError):
            failure = self.watchdog.report(str(error) if self.is_driver else f"rank {rank}: {error}", rank, "input")
        elif isinstance(error, Interrupted | KeyboardInterrupt):
            failure = self.watchdog.report(f"rank {rank} was stopped by {str(error) or 'SIGINT'}", rank, "signal")
        else:
            failure = self.watchdog.report(describe_error(rank, error), rank)
        self._end_others(failure)
        self._close(failed=True)
        own = failure.rank == rank == failure.witness and failure.kind != "silent"
        if failure.kind == "input":
            result: BaseException = error if own else InputError(failure.message)
        elif isinstance(error, Interrupted | KeyboardInterrupt) and failure.kind == "signal":
            result = error
        elif own and self.is_driver and isinstance(error, OSError | GenerationError):
            result = error  # a full disk, a closed pipe or a failed request is no fault of the pipeline
        else:
            result = RankFailure(failure.message)
            result.__cause__ = error if own else None
        result.quiet = self._announced or not self._speaks(failure)  # type: ignore[attr-defined]
        return result

    def part(self) -> None:
        """Shuts down cleanly. No rank closes a connection until every rank has read all that was sent on it."""
        if self.store.port is None:
            with suppress(StoreGone):  # the store's host may be a rank, which exits once it has heard from all
                self.gather("done")
        self._close(failed=False)

    def _close(self, failed: bool) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        self.watchdog.stop()
        try:
            self.before_closing()
            if self.transport:
                self.transport.close(failed)
        finally:
            for child in self.children:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(timeout=0 if failed else 10)
                child.kill()
                child.wait()

    def _exits(self) -> dict[int, int]:
        return {rank: code for rank, child in enumerate(self.children) if (code := child.poll()) is not None}

    def _speaks(self, failure: Failure) -> bool:
        """Whether this rank should print the failure. Only one rank on each node does."""
        if self.store.port is not None:  # the driver spawned the ranks, so it prints, or rank 0 does if it was lost
            driver_went = failure.rank == self.place.size - 1 and failure.witness != failure.rank
            return self.is_driver or (driver_went and self.place.rank == 0)
        same_node = 0 <= failure.witness - (self.place.rank - self.place.local_rank) < self.place.local_size
        return failure.witness == self.place.rank if same_node else self.place.local_rank == 0

    def _end_others(self, failure: Failure) -> None:
        for child in self.children:
            child.kill()
        # A stopped process ignores all but SIGKILL, which torchrun would send only after 30 s.
        if failure.kind == "silent" and failure.witness != failure.rank and failure.rank in self._process_ids:
            with suppress(ProcessLookupError):
                os.kill(self._process_ids.pop(failure.rank), signal.SIGKILL)

    def _abandon(self, failure: Failure) -> None:
        """Runs on the watchdog's thread after a failure.

        The main thread may be waiting, loading or hung. This tries to unblock it, and ends a disposable process if the
        main thread has not shut down in time.
        """
        if failure.kind == "silent" and self._speaks(failure):
            self._announce(failure)
        self._end_others(failure)
        if isinstance(self.transport, NcclTransport):
            threading.Thread(target=self.transport.abort, daemon=True).start()
        patience = GRACE_SECONDS / 4 if failure.kind == "silent" else GRACE_SECONDS
        if not self._closed.wait(patience) and self._disposable:
            if self._speaks(failure):
                self._announce(failure)
            os._exit(1)

    def _announce(self, failure: Failure) -> None:
        if not self._announced:
            self._announced = True
            log.error("%s", failure.message)


def python_command(module: str) -> list[str]:
    """Runs the module's `main`, with the same copy of spd as this process and nothing from the working directory."""
    home = str(Path(spd.__file__).parent.parent)
    program = (
        f"import sys; sys.path.insert(0, {home!r}); import spd; del sys.path[0]; from {module} import main; main()"
    )
    return [sys.executable, "-P", "-c", program]


def transport_kind(device: str, wanted: str, place: Placement) -> type[GlooTransport]:
    """Chooses the transport between processes. `wanted` is the `pipeline.transport` setting."""
    if device == "cuda":
        return NcclTransport
    return SocketTransport if wanted == "auto" and place.local_size == place.size else GlooTransport


def describe_error(rank: int, error: BaseException) -> str:
    out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
    cause = f"{type(error).__name__}: {error}"
    if not out_of_memory:
        return f"rank {rank} failed: {cause}"
    advice = "Lower cache.memory_fraction, max_batch, max_rows or max_context, or use more stages"
    return f"rank {rank} ran out of memory: {cause}. {advice}"


def _process_namespace() -> str:
    """Identifies this process's PID namespace, because containers may share a host name but not process ids."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
    return ""
