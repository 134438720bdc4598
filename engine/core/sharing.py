"""Lets several calls use one engine at once, from one thread or from many. Their requests share the batch."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager

from spd.engine.core.engine import Engine
from spd.engine.requests.pieces import Piece, Pieces
from spd.engine.requests.request import Request
from spd.stages.errors import GenerationError


class FairLock:
    """A lock that serves its waiters in order. A plain one would go back to the thread that has just released it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[int] = deque()

    def __enter__(self) -> None:
        with self._changed:
            self._queue.append(me := threading.get_ident())
            try:
                while self._queue[0] != me:
                    self._changed.wait()
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._queue.remove(threading.get_ident())
            self._changed.notify_all()


@contextmanager
def ctrl_c_between_ticks() -> Iterator[list[bool]]:
    """Holds a first Ctrl-C back, because a tick that is cut short ends the pipeline. The list then gains an entry.

    KeyboardInterrupt is raised when the block ends, or at once by a second Ctrl-C.
    """
    pressed: list[bool] = []
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield pressed
        return

    def note(*_: object) -> None:
        pressed.append(True)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed:
        raise KeyboardInterrupt


class SharedEngine:
    """Each caller steps the engine in turn, for everybody, until its own requests are done."""

    def __init__(self, engine: Callable[[], Engine]) -> None:
        """`engine` returns the engine, or raises once the pipeline is closed."""
        self._engine = engine
        self.turn = FairLock()
        self._thread: threading.Thread | None = None  # the one that stepped last
        # Callers note their leaving here without waiting for a turn, since the garbage collector may close a stream
        # in the middle of a tick.
        self._left: deque[Request] = deque()
        self._awaited: dict[Request, deque[Request]] = {}  # where to put a request when it finishes, if anywhere

    def complete(self, requests: Sequence[Request]) -> None:
        pending = list(reversed(requests))

        def is_done() -> bool:
            while pending and not pending[-1].unfinished:
                pending.pop()
            return not pending

        with self._added(requests):
            self._step_until(is_done)
        self.settle()

    def as_completed(self, requests: Sequence[Request]) -> Generator[Request, None, None]:
        finished: deque[Request] = deque()
        self._awaited.update(dict.fromkeys(requests, finished))
        with self._added(requests):
            for _ in requests:
                self._step_until(lambda: bool(finished))
                yield finished.popleft()
        self.settle()

    def stream(self, request: Request) -> Generator[Piece, None, None]:
        text, pieces = Pieces(request.sequences[0]), list[Piece]()

        def has_news() -> bool:
            pieces[:] = [] if (piece := text.take()) is None else [piece]
            return bool(pieces) or not request.unfinished

        with self._added([request]):
            while True:
                self._step_until(has_news)
                if not pieces:
                    break
                yield pieces[0]
        self.settle()
        if request.error:
            raise GenerationError(request.error)

    def settle(self, abort_all: bool = False) -> None:
        """Aborts the requests whose callers have left, and empties the pipeline if no others remain."""
        with ctrl_c_between_ticks(), self.turn:
            engine = self._entered()
            if abort_all or not engine.has_unfinished:
                engine.drain()

    def between_ticks(self, work: Callable[[], None]) -> None:
        with ctrl_c_between_ticks(), self.turn:
            self._entered()
            work()

    @contextmanager
    def _added(self, requests: Sequence[Request]) -> Iterator[None]:
        try:
            with self.turn:
                for request in self._engine().in_order(requests):
                    self._engine().add(request)
            yield
        finally:
            self._left += (request for request in requests if request.unfinished)

    def _step_until(self, is_done: Callable[[], bool]) -> None:
        self._thread = None  # The caller may have changed the thread's device or its number of threads meanwhile.
        with ctrl_c_between_ticks() as pressed:
            while not pressed:
                with self.turn:
                    if is_done():
                        return
                    for request in self._entered().step():
                        if request in self._awaited:
                            self._awaited.pop(request).append(request)

    def _entered(self) -> Engine:
        engine = self._engine()
        if self._thread is not threading.current_thread():
            self._thread = threading.current_thread()
            engine.enter()
        while self._left:
            engine.abort(request := self._left.popleft())
            self._awaited.pop(request, None)
        return engine
