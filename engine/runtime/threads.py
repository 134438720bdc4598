"""Runs every rank as a thread of this process, for `pipeline.transport=local` or a pipeline of one rank."""

import threading
from contextlib import nullcontext

from spd.comm.local import LocalNetwork
from spd.comm.store import Placement
from spd.comm.transport import RankFailure
from spd.comm.watchdog import Step
from spd.engine.core.worker import Worker
from spd.engine.planning.plan import Plan
from spd.engine.runtime.device import Device
from spd.engine.runtime.group import describe_error
from spd.engine.runtime.launcher import Launcher
from spd.engine.runtime.rank import Rank


class ThreadLauncher(Launcher):
    """The calling thread runs the driver, and each worker gets a thread of its own."""

    may_spawn = True

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []

    def connect(self, plan: Plan | None) -> list[Rank]:
        assert plan
        count = plan.ranks
        self._network = LocalNetwork(count, aborts_quietly=True)
        places = [Placement(index, count, index, count) for index in range(count)]
        # On a CPU, concurrent ranks would only compete for the cores and the GIL. A lock makes them take turns, and
        # each uses all the cores during its turn. Shards wait for each other in the middle of a step, so they cannot.
        turn: Step = threading.Lock() if plan.device == "cpu" and plan.shards == 1 else nullcontext()
        self._ranks = [
            Rank(plan, place, Device(plan, place, as_thread=True), transport, turn)
            for place, transport in zip(places, self._network.transports, strict=True)
        ]
        return self._ranks

    def start(self, workers: list[Worker]) -> None:
        for rank, worker in enumerate(workers):
            self._threads.append(threading.Thread(target=self._serve, args=(rank, worker), daemon=True))
            self._threads[-1].start()

    def stopped(self) -> None:
        for thread in self._threads:
            thread.join()

    def fail(self, error: BaseException) -> BaseException:
        if self._threads:
            self._network.fail(RankFailure("the driver has stopped"))
        for thread in self._threads:
            thread.join(timeout=5)
        return error

    def _serve(self, rank: int, worker: Worker) -> None:
        try:
            self._ranks[rank].device.enter()
            for _ in worker.serve():
                pass
        except Exception as error:
            failure = RankFailure(describe_error(rank, error))
            failure.__cause__ = error
            self._network.fail(failure)
        worker.transport.close()
