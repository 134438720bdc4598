"""Distils a head from a corpus: it learns the target's own distribution over the draft vocabulary."""

import random
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from spd.speculation.spd.checkpoint import HeadConfig, StoredHead
from spd.speculation.spd.network import Network
from spd.speculation.training.corpus import Corpus
from spd.speculation.training.fitting import TEACHER_TEMPERATURE, Fitting, Schedule, Teacher
from spd.speculation.training.muon import Muon
from spd.stages.partition import balanced_split
from spd.stages.spec import ModelSpec

STAGE_COUNTS = (2, 2, 3, 4, 8)  # Training samples its pipeline depths from this list, so 2 is twice as likely.
WEIGHT_DECAY = 0.05


def likely_splits(spec: ModelSpec) -> list[list[int]]:
    costs = spec.layer_costs
    # The last stage also runs the LM head and the SPD head, which is estimated at three layers.
    last_stage = spec.lm_head_cost + 3 * costs[-1]
    counts = [min(stages, spec.num_layers) for stages in STAGE_COUNTS]
    return [balanced_split(costs, [0] * (stages - 1) + [last_stage]) for stages in counts]


def depth_types(anchors: Sequence[int], split: Sequence[int]) -> list[int]:
    """Returns the type of a row that has finished 0, 1, ... n - 1 of the n stages in `split`."""
    return [bisect_right(anchors, level) - 1 for level in [0, *accumulate(split[:-1])]]


def random_view(choose: random.Random, anchors: Sequence[int], splits: Sequence[Sequence[int]]) -> list[int]:
    """Samples the types of the rows in flight, newest first; see `network.py`.

    It simulates a pipeline that is filling or full, with a short chain of rows in each packet. Most views are short,
    because in decoding each rejected draft empties the pipeline.
    """
    types = depth_types(anchors, choose.choice(splits))
    view = [0]
    for depth, row_type in enumerate(types):
        if depth:
            if choose.random() < 0.4:
                break
            view.append(row_type)
        while choose.random() < 0.25:
            view.append(row_type)
    return view[:10]


class HeadTrainer(Fitting):
    network: Network

    def __init__(
        self, config: HeadConfig, spec: ModelSpec, teacher: Teacher, corpus: Corpus, schedule: Schedule
    ) -> None:
        super().__init__(teacher, corpus, schedule)
        self._config, self._splits = config, likely_splits(spec)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(schedule.seed)
            self.network = Network(config, spec, teacher.final_norm.cpu()).to(self._device)
        weights = list(self.network.parameters())
        self.optimizers = [
            Muon([w for w in weights if w.dim() == 2], schedule.learning_rate, WEIGHT_DECAY),
            torch.optim.AdamW([w for w in weights if w.dim() == 1], schedule.learning_rate, weight_decay=0),
        ]

    def _logits(self, index: int, count: int, view: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Returns the head's and the teacher's logits for an example's last `count` tokens.

        Each is [count, draft vocabulary].
        """
        features = self._corpus[index].features.to(self._device).float()
        with torch.autocast("cuda", torch.bfloat16, enabled=features.is_cuda):
            logits = self.network(features, count, view) @ self._teacher.lm_head.T
        return logits.float(), self._teacher.logits(features[-count:, -1])

    def _losses(self, batch: list[int], choose: random.Random, mine: slice) -> Iterator[Tensor]:
        targets = sum(map(self._guessed, batch))
        views = [random_view(choose, self._config.anchors, self._splits) for _ in batch]
        for index, view in zip(batch[mine], views[mine], strict=True):
            logits, teacher = self._logits(index, self._guessed(index), view)
            yield F.cross_entropy(logits, (teacher / TEACHER_TEMPERATURE).softmax(1), reduction="sum") / targets

    @torch.no_grad()
    def held_out_acceptance(self) -> float | None:
        """Measures half of the examples as if just after a rejection, and half in a full pipeline of two stages."""
        right = total = 0
        views = [[0], depth_types(self._config.anchors, self._splits[0])]
        for place, index in enumerate(self._held_out):
            logits, teacher = self._logits(index, len(self._corpus.targets(index)), views[place % 2])
            guessable = torch.isin(self._corpus.targets(index).to(self._device), self._teacher.token_ids)
            right += int(((logits.argmax(1) == teacher.argmax(1)) & guessable).sum())
            total += len(logits)
        return right / total if total else None

    def save_weights(self, folder: Path, held_out_acceptance: float | None) -> None:
        self._config.training["held_out_acceptance"] = held_out_acceptance
        tensors = {name: x.to("cpu", torch.bfloat16).contiguous() for name, x in self.network.export().items()}
        StoredHead(str(folder), self._config, tensors, self._teacher.token_ids.cpu()).save(folder)
