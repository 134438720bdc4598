"""Every rank as a thread of this process: `pipeline.transport=local`."""

import threading
from contextlib import nullcontext

from spd.comm.board import Place
from spd.comm.local import LocalNetwork
from spd.comm.transport import RankFailure
from spd.comm.watch import Step
from spd.engine.assembly import Rank
from spd.engine.crew import describe_error
from spd.engine.driver import Driver
from spd.engine.method import Method
from spd.engine.plan import Plan
from spd.engine.worker import Worker
from spd.stages.packet import CacheSize


class Threads:
    """The calling thread is the driver."""

    def __init__(self, plan: Plan) -> None:
        count = plan.ranks
        self.ranks = [Rank(plan, Place(index, count, index, count), as_thread=True) for index in range(count)]
        self._network = LocalNetwork(count)
        # Threads that share a CPU and the GIL only get in each other's way, so they take turns with all the cores.
        self._turn: Step = threading.Lock() if plan.device == "cpu" else nullcontext()
        self._threads: list[threading.Thread] = []

    def build(self, size: CacheSize, method: Method) -> tuple[list[Worker], Driver]:
        """One rank at a time: a graph is recorded while the device is otherwise idle."""
        workers = []
        for rank, transport in zip(self.ranks[:-1], self._network.transports, strict=False):
            rank.enter()
            workers.append(rank.worker(size, transport, self._turn))
        self.ranks[-1].enter()
        return workers, self.ranks[-1].driver(size, method, self._network.transports[-1], self._turn)

    def start(self, workers: list[Worker]) -> None:
        for rank, worker in zip(self.ranks, workers, strict=False):
            self._threads.append(threading.Thread(target=self._serve, args=(rank, worker), daemon=True))
            self._threads[-1].start()

    def join(self, timeout: float | None = None) -> None:
        for thread in self._threads:
            thread.join(timeout)

    def abort(self) -> None:
        self._network.fail(RankFailure("the driver has stopped"))
        self.join(timeout=5)

    def _serve(self, rank: Rank, worker: Worker) -> None:
        try:
            rank.enter()
            for _ in worker.serve():
                pass
        except Exception as error:
            failure = RankFailure(describe_error(worker.rank, error))
            failure.__cause__ = error
            self._network.fail(failure)
        worker.transport.close()
