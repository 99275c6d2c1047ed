"""Which layers learn in fine-tuning, and how fast."""

from typing import Any

from flax.traverse_util import path_aware_map

from jbert.config import Config, TuningConfig
from jbert.errors import UserError
from jbert.tasks.base.task import FINETUNING_KEYS, Task
from jbert.types import Params

COLUMN_KEYS = ("data.layout", "data.pair_field", "data.label_field", "data.decimal")
# Without pairs, an embedding model and a reranker train on crops of a corpus.
SEARCH_KEYS = (*FINETUNING_KEYS, *COLUMN_KEYS, "data.weights", "data.drop_duplicates")


class TuningTask(Task):
    """A task that starts from a trained model, whose lower layers it can freeze or train more slowly."""

    section = "finetune"

    @classmethod
    def check_config(cls, config: Config) -> None:
        super().check_config(config)
        layers, finetune = config.model.layers, config.finetune
        if (finetune.frozen_layers or 0) > layers:
            raise UserError(
                f"finetune.frozen_layers={finetune.frozen_layers} is too many. Set it to {layers} or fewer."
            )
        if config.model.layer_groups and (finetune.frozen_layers not in (None, 0, layers) or finetune.layer_decay != 1):
            raise UserError(
                "The model's layers share their parameters, so they cannot be treated apart. "
                f"Leave finetune.layer_decay at 1, and set finetune.frozen_layers to 0, {layers} or None."
            )
        if not all(-layers - 1 <= layer <= layers for layer in finetune.feature_layers):
            raise UserError(
                f"The model has {layers} layers. Keep finetune.feature_layers between {-layers - 1} and {layers}."
            )

    def rate_scales(self, params: Params) -> Any:
        return layer_scales(self.config, self.setup.architecture.layers, params)


def layer_scales(config: TuningConfig, layers: int, params: Params) -> Any:
    """Return each parameter's multiple of the learning rate: 0 if frozen, and less in lower layers if it decays."""
    frozen = layers if config.feature_layers else config.frozen_layers

    def scale(path: tuple[Any, ...], _: object) -> float:
        if path[0] != "encoder" or path[1] == "pooler":
            return 1.0
        depth = int(path[2]) + 1 if path[1] == "layers" and path[2].isdecimal() else {"norm": layers}.get(path[1], 0)
        return 0.0 if frozen is not None and depth <= frozen else config.layer_decay ** (layers + 1 - depth)

    return path_aware_map(scale, params)
