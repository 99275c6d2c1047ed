"""A `model` key that the user sets is applied to the model that the run starts from, or else it is refused."""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any

from jbert.config import Architecture, Config, GrowConfig
from jbert.config.convert import changed_keys
from jbert.config.model import DROPOUT_KEYS
from jbert.errors import UserError
from jbert.families import family_of
from jbert.loading.weights import Weights
from jbert.models.derive import with_blocks
from jbert.runs.unused_keys import spelt
from jbert.tasks import task_of

log = logging.getLogger(__name__)


def with_model_keys(weights: Weights, config: Config, chosen: Collection[str]) -> Weights:
    """Apply the user's `model` keys to the source model. A shipped recipe's shape gives way to the model's."""
    shape, params = weights.network.architecture, weights.params
    users_keys, recipes_keys = _differences(config, shape, chosen)
    for key, value in users_keys.items():
        if fix := _why_not(key, value, shape, config):
            has = spelt(_value(shape, key))
            raise UserError(f"model.{key}={spelt(value)} cannot apply to {config.source}, which has {has}. {fix}.")
    if recipes_keys:
        log.info(f"The shape of {config.source} applies, and not the config's {_listed(recipes_keys)}.")
    if "layers" in users_keys:
        log.info(f"Of the {shape.layers} layers of {config.source}, the lowest {users_keys['layers']} are kept.")
        params = with_blocks(params, list(range(users_keys["layers"])))
    network = weights.network.clone(architecture=dataclasses.replace(shape, **users_keys))
    return weights._replace(network=network, params=params)


def warn_of_model_keys(config: Config, stored: Architecture, chosen: Collection[str]) -> None:
    """Warn that a resumed run ignores the keys that its stored model lacks. It may have begun with them."""
    if users_keys := _differences(config, stored, chosen)[0]:
        log.warning(
            f"The run goes on with the model that it began with, and not with {_listed(users_keys)}. "
            "For that, pass another --workdir."
        )


def _differences(config: Config, shape: Architecture, chosen: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the keys whose values differ from the model's: those that the user set, and then the others."""
    is_set = {*changed_keys(config.model.architecture), *chosen}.intersection(vars(shape)) - set(DROPOUT_KEYS)
    values = {key: getattr(config.model, key) for key in vars(shape) if key in is_set}
    differing = {
        key: value for key, value in values.items() if value not in (getattr(shape, key), _value(shape, key), None)
    }
    # No shipped config for fine-tuning has a shape, so there any is the user's.
    users_keys = {key: value for key, value in differing.items() if key in chosen or config.finetune.task}
    return users_keys, {key: value for key, value in differing.items() if key not in users_keys}


def _value(shape: Architecture, key: str) -> Any:
    if key == "family":
        return family_of(shape).model_type
    return shape.inner_size if key == "feed_forward" else getattr(shape, key)


def _why_not(key: str, value: Any, shape: Architecture, config: Config) -> str | None:
    if key == "init_std":  # of the new heads
        return None
    if config.task and (advice := task_of(config).key_advice.get(f"model.{key}")):
        return advice
    if key == "pooling":
        is_cls_first = not (shape.causal or shape.decoder_layers) and shape.layer_type == "standard"
        is_possible = value == "mean" or value == ("cls" if is_cls_first else "last")
        return None if is_possible and not shape.decoder_layers else "Leave it unset"
    if key == "layers" and not config.init:
        return "Set pretrain.student_layers instead"
    if key == "layers" and not (shape.layer_groups or shape.decoder_layers):
        return None if value < shape.layers else "Keep fewer layers, or start from another model"
    if key in vars(GrowConfig()) and config.init:
        return f"Set grow.{key} instead"
    return "Leave it unset, or start from another model"


def _listed(values: dict[str, Any]) -> str:
    return ", ".join(f"model.{key}={spelt(value)}" for key, value in values.items())
