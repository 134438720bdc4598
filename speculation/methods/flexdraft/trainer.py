"""Distils FlexDraft's weights from a corpus: each mask row learns the target's distribution at its own position."""

import random
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from spd.speculation.methods.flexdraft.checkpoint import FLEX, FlexConfig
from spd.speculation.methods.flexdraft.network import Network, Text
from spd.speculation.training.corpus import Corpus
from spd.speculation.training.fitting import TEACHER_TEMPERATURE, Fitting, Schedule, Teacher
from spd.speculation.training.muon import Muon, fast_products
from spd.stages.loading.loader import LoadedModel

ANCHOR_SHARE = 4  # Each epoch uses one in this many positions as an anchor, so that a batch spans more texts.
TEXTS_AT_ONCE, SAMPLED_TEXTS = 4, 16
DECAY = 0.5  # Each draft's weight in the loss is this many times the previous draft's.
# The loss weight of row 0. It drafts nothing, but learning to predict the bonus token teaches the rows where to attend.
BONUS_WEIGHT = 0.5
# This share of the groups is trained without the calibrator, so that the mask rows also work without it.
UNCALIBRATED_SHARE = 0.1
WEIGHT_DECAY = 0.02


class FlexTrainer(Fitting):
    network: Network

    def __init__(
        self, config: FlexConfig, target: LoadedModel, teacher: Teacher, corpus: Corpus, schedule: Schedule
    ) -> None:
        super().__init__(teacher, corpus, schedule)
        self._config = config
        examples = map(corpus.__getitem__, range(min(len(corpus), SAMPLED_TEXTS)))
        features = torch.cat([each.features[each.first_target - 1 :, -1 - config.layers] for each in examples])
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(schedule.seed)
            self.network = Network(config, target, features.to(self._device).float())
        # The target's projections vary in magnitude, so each one's learning rate is scaled to change it by a similar
        # fraction.
        matrices = [w for w in self.network.tuned if w.dim() == 2]
        groups = [{"params": [w], "scale": float(w.detach().std()) * w.shape[1] ** 0.5} for w in matrices]
        groups.append({"params": [self.network.inner.weight, self.network.outer.weight]})
        vectors = [w for w in self.network.parameters() if w.dim() == 1]
        self.optimizers = [
            Muon(groups, schedule.learning_rate, WEIGHT_DECAY),
            torch.optim.AdamW(vectors, schedule.learning_rate, weight_decay=0),
        ]
        weights = torch.tensor([BONUS_WEIGHT, *(DECAY**depth for depth in range(config.block - 1))])
        self._weights = (weights / weights.sum()).to(self._device)

    def _weight(self, index: int) -> int:
        return -(-self._guessed(index) // ANCHOR_SHARE)

    def _last_positions(self, index: int, count: int) -> range:
        length = len(self._corpus.tokens[index]) - 1
        return range(length - count, length)

    def _logits(self, anchors: dict[int, list[int]], strength: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the mask rows' logits, the teacher's logits, and which rows lie inside their text.

        `anchors` maps an example's index to its anchor positions, each of which gets one group. Both sets of logits are
        [groups, block, draft vocabulary], and the third result is [groups, block].
        """
        texts, bonus, teacher, inside = [], [], [], []
        for index, positions in anchors.items():
            features = self._corpus[index].features.to(self._device, self.network.mask.dtype)
            own = torch.tensor(positions, device=self._device)
            texts.append(Text(features[: max(positions) + 1, -1 - self._config.layers : -1], own))
            # The position before each mask row, where the teacher predicts that row's token.
            before = own[:, None] + torch.arange(self._config.block, device=self._device)
            inside.append(before < len(features))
            before = before.clamp(max=len(features) - 1)
            bonus.append(features[before[:, 1], 0])
            teacher.append(features[before, -1])
        with fast_products(self._device, self.network.spec.hidden_size):
            logits = self.network.calibrated(self.network(texts), torch.cat(bonus), strength) @ self._teacher.lm_head.T
        return logits.float(), self._teacher.logits(torch.cat(teacher)), torch.cat(inside)

    def _losses(self, batch: list[int], choose: random.Random, mine: slice) -> Iterator[Tensor]:
        draws = []
        for index in batch:
            anchors = choose.sample(self._last_positions(index, self._guessed(index)), self._weight(index))
            draws.append((index, anchors, [float(choose.random() > UNCALIBRATED_SHARE) for _ in anchors]))
        groups = sum(map(self._weight, batch))
        draws = draws[mine]
        while draws:
            part = {index: (anchors, strengths) for index, anchors, strengths in draws[:TEXTS_AT_ONCE]}
            draws = draws[TEXTS_AT_ONCE:]
            strength = torch.tensor([x for _, each in part.values() for x in each], device=self._device)
            logits, teacher, inside = self._logits({index: each[0] for index, each in part.items()}, strength)
            wanted = teacher.div_(TEACHER_TEMPERATURE).softmax(-1).flatten(0, 1)
            losses = F.cross_entropy(logits.flatten(0, 1), wanted, reduction="none").view_as(inside)
            yield (losses * inside * self._weights).sum() / groups

    @torch.no_grad()
    def held_out_acceptance(self) -> float | None:
        right = total = 0
        for index in self._held_out:
            anchors = list(self._last_positions(index, len(self._corpus.targets(index))))[:-1:ANCHOR_SHARE]
            if anchors:
                logits, teacher, _ = self._logits({index: anchors}, torch.ones(len(anchors), device=self._device))
                drafted = self._corpus.tokens[index][torch.tensor(anchors) + 2].to(self._device)
                agreed = logits[:, 1].argmax(1) == teacher[:, 1].argmax(1)
                right += int((agreed & torch.isin(drafted, self._teacher.token_ids)).sum())
                total += len(anchors)
        return right / total if total else None

    def save_weights(self, folder: Path, held_out_acceptance: float | None) -> None:
        self._config.training["held_out_acceptance"] = held_out_acceptance
        tensors = {name: x.to("cpu", torch.bfloat16).contiguous() for name, x in self.network.export().items()}
        FLEX.save(folder, self._config, tensors | {"token_ids": self._teacher.token_ids.cpu().int()})
