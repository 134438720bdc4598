"""How the ranks come to run, and how they talk before and after the ticks. There are three ways:

- `ThreadLauncher`: every rank is a thread of this process.
- `SpawnLauncher`: this process is the driver, and starts the other ranks.
- `TorchrunLauncher`: torchrun has started them all.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from spd.engine.core.worker import Worker
from spd.engine.planning.memory import FreeMemory
from spd.engine.planning.plan import Plan
from spd.engine.runtime.rank import Rank
from spd.stages.packet import CacheSize


class Launcher(ABC):
    """A pipeline calls the methods in the order in which they stand here. `fail` may come at any time."""

    is_driver = True  # whether the driver is among this process's ranks
    started_ranks: int | None = None  # if their number was fixed before the plan
    # Whether every rank runs the user's script. They then share its results, and stay in touch until `close`.
    runs_script_everywhere = False

    @abstractmethod
    def connect(self, plan: Plan | None) -> list[Rank]:
        """Returns this process's ranks, each with its transport. Only the driver has the plan so far."""

    @abstractmethod
    def agree(self, own: list[FreeMemory], decide: Callable[[list[FreeMemory]], CacheSize]) -> CacheSize:
        """The driver decides from every rank's memory, in the pipeline's order, and all get its answer."""

    def loaded(self) -> None:  # noqa: B027 - threads have nothing to do here
        """This process's ranks have their weights. Returns when all do, and their connections are open."""

    def barrier(self) -> None:  # noqa: B027
        """Returns when every process has called it."""

    def start(self, workers: list[Worker]) -> None:  # noqa: B027
        """Runs this process's workers, unless the calling thread is to run one itself."""

    def stopped(self) -> None:  # noqa: B027
        """The driver has told the workers to stop. Returns when this process's have."""

    def unloaded(self) -> None:  # noqa: B027
        """Nothing more will travel through the transports."""

    def close(self) -> None:  # noqa: B027
        """The script is done with the pipeline."""

    @abstractmethod
    def fail(self, error: BaseException) -> BaseException:
        """Ends every rank. Returns what to raise, which is the pipeline's first failure."""
