"""`task=train speculation=spd`: its settings, and the head that they describe."""

from dataclasses import dataclass
from typing import Any

from spd.configs.schema import Config
from spd.speculation.method import MethodSetup
from spd.speculation.spd.checkpoint import HeadConfig
from spd.speculation.spd.trainer import HeadTrainer
from spd.speculation.training.fitting import Fitting
from spd.speculation.training.recipe import CorpusRecipe
from spd.speculation.training.settings import settings_for
from spd.stages.errors import InputError

LEAST_WINDOW = 512


@dataclass
class HeadSettings:
    tokens: int = 250_000
    answer_tokens: int = 256
    epochs: float = 4.0
    layers: int = 1
    anchors: list[int] | None = None
    vocabulary: int = 8192
    batch_tokens: int = 3072
    learning_rate: float = 0.01
    seed: int = 0


class HeadRecipe(CorpusRecipe):
    settings: HeadSettings

    def __init__(self, config: Config, setup: MethodSetup) -> None:
        self._setup = setup
        spec = setup.spec
        self.settings = settings_for(HeadSettings, config, ())
        total = spec.num_layers
        anchors = self.settings.anchors or [round(total * share) for share in (1 / 8, 1 / 4, 1 / 2, 2 / 3)]
        if not all(0 <= anchor <= total for anchor in anchors):
            raise InputError(f"train.anchors must lie between 0 and the model's {total} layers, not {anchors}.")
        self.levels = sorted({0, *anchors, total})

    def trainer(self, record: dict[str, Any], *lesson: Any) -> Fitting:
        config = HeadConfig(
            anchors=self.levels,
            layers=self.settings.layers,
            intermediate_size=self._setup.spec.intermediate_size or 3 * self._setup.spec.hidden_size,
            # The window is limited because the head does not see longer distances in training.
            window=max(LEAST_WINDOW, 2 * self.settings.answer_tokens),
            **record,
        )
        return HeadTrainer(config, self._setup.spec, *lesson)
