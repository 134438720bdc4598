"""`task=train speculation=flexdraft`: its settings, and the weights that they describe.

The paper's recipe is not fully known, so the loss's weights in `trainer.py` and the starting values in `network.py` are
ours. Our calibrator adds to the hidden state in front of the LM head, where the paper's adds to the logits. That is the
same map with its last matrix tied to the LM head, and far smaller.
"""

from dataclasses import dataclass
from typing import Any

import torch

from spd.configs.schema import Config
from spd.speculation.method import MethodSetup
from spd.speculation.methods.flexdraft.checkpoint import FlexConfig
from spd.speculation.methods.flexdraft.trainer import FlexTrainer
from spd.speculation.training.fitting import Fitting
from spd.speculation.training.recipe import CorpusRecipe
from spd.speculation.training.settings import settings_for
from spd.stages.backends.torch.backend import TorchBackend
from spd.stages.errors import InputError
from spd.stages.loading.loader import LoadedModel
from spd.stages.loading.model import open_weights

# By default, a group has FLEX_BLOCK mask rows, and FLEX_SHARE of the target's layers run them.
FLEX_BLOCK, FLEX_SHARE = 4, 1 / 5


@dataclass
class FlexSettings:
    tokens: int = 200_000
    answer_tokens: int = 256
    epochs: float = 2.0
    layers: int | None = None
    rank: int = 1536
    vocabulary: int = 8192
    batch_tokens: int = 512
    learning_rate: float = 0.02
    seed: int = 0


class FlexRecipe(CorpusRecipe):
    settings: FlexSettings

    def __init__(self, config: Config, setup: MethodSetup) -> None:
        self._setup = setup
        spec = setup.spec
        self.settings = settings_for(FlexSettings, config, ("width",))
        total = spec.num_layers
        self._layers = self.settings.layers or max(1, round(total * FLEX_SHARE))
        self._block = config.speculation.width or FLEX_BLOCK
        if not spec.has_plain_attention:
            raise InputError(
                f"FlexDraft's mask rows need plain attention in every layer, and {spec.family} has recurrent layers, "
                "latents or further norms. Use spd."
            )
        if self._layers > total:
            raise InputError(f"train.layers={self._layers} is more than the model's {total} layers. Lower it.")
        if self._block < 2:
            raise InputError("speculation.width=1 leaves a block no room for a draft. Use 2 or more.")
        self.levels = sorted({0, *range(total - self._layers, total + 1)})

    def trainer(self, record: dict[str, Any], *lesson: Any) -> Fitting:
        record["training"]["width"] = self._block
        config = FlexConfig(layers=self._layers, block=self._block, rank=self.settings.rank, **record)
        backend = TorchBackend(lesson[0].lm_head.device, torch.float32)
        target = LoadedModel(backend, self._setup.spec, open_weights(self._setup.source), unpacks=True)
        return FlexTrainer(config, target, *lesson)
