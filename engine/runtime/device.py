"""The card or the cores that a rank runs on."""

import gc
import socket
from contextlib import ExitStack

import torch

from spd.comm.store import Placement
from spd.engine.planning.memory import FreeMemory, free_memory, usable_cores
from spd.engine.planning.plan import Plan
from spd.engine.runtime import rehearsal
from spd.stages.errors import InputError


class Device:
    def __init__(self, plan: Plan, place: Placement, as_thread: bool = False) -> None:
        """Raises InputError if the node has too few GPUs. Ranks that are threads may share one."""
        self.threads = plan.threads or max(1, usable_cores() // (plan.shards if as_thread else place.local_size))
        self.torch = torch.device("cpu")
        self._callers_card = ExitStack()
        if plan.device == "cuda":
            gpus = torch.cuda.device_count()
            if place.local_size > gpus and not as_thread:
                raise InputError(
                    f"{place.local_size} ranks on this node need a GPU each, and it has {gpus}. "
                    "Use fewer stages, or pipeline.transport=local to let stages share a GPU."
                )
            self.torch = torch.device("cuda", place.local_rank % gpus)
            # Unlike `set_device`, this puts no context on a card that the process has never used.
            self._callers_card.enter_context(torch.cuda.device(torch.cuda.current_device()))
        self._name = f"{self.torch} on {socket.gethostname()}"

    def enter(self) -> None:
        """Applies the thread count and the card to the calling thread."""
        torch.set_num_threads(self.threads)
        if self.torch.type == "cuda":
            torch.cuda.set_device(self.torch)

    def leave(self) -> None:
        """Gives the process's unused memory back to the cards, and the calling thread the card that it had before."""
        if self.torch.type == "cuda":
            gc.collect()  # Stages and their graphs form reference cycles.
            torch.cuda.empty_cache()
            self._callers_card.close()

    def memory_before_loading(self) -> FreeMemory:
        return FreeMemory(self._name, free_memory(self.torch))

    def memory_left(self, peak: int) -> FreeMemory:
        """Returns the memory still free. Call it after every rank on the card has loaded and measured its peak."""
        return FreeMemory(self._name, rehearsal.unreserved_memory(self.torch), peak)
