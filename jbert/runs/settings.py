"""No setting is ignored: one that a run cannot use is applied to its first model, refused, or named in a warning."""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any, get_type_hints

from jbert.config import Architecture, Config, GrowConfig
from jbert.config.config import RUN_KEYS
from jbert.config.model import DROPOUT_KEYS
from jbert.config.subtasks import changed_keys, subtask_configs
from jbert.errors import UserError
from jbert.families import family_of
from jbert.loading.weights import Weights
from jbert.models.derive import with_blocks
from jbert.tasks import task_of

log = logging.getLogger(__name__)


def with_model_keys(weights: Weights, config: Config, chosen: Collection[str]) -> Weights:
    """The first model with the `model` keys that the user chose. A shipped recipe's shape gives way to the model's."""
    shape, params = weights.network.architecture, weights.params
    wanted, others = _differences(config, shape, chosen)
    for key, value in wanted.items():
        if fix := _why_not(key, value, shape, config):
            own = _spelt(_value(shape, key))
            raise UserError(f"model.{key}={_spelt(value)} cannot apply to {config.source}, which has {own}. {fix}.")
    if others:
        log.info(f"The shape of {config.source} applies, and not the config's {_listed(others)}.")
    if "layers" in wanted:
        log.info(f"Of the {shape.layers} layers of {config.source}, the lowest {wanted['layers']} are kept.")
        params = with_blocks(params, list(range(wanted["layers"])))
    network = weights.network.clone(architecture=dataclasses.replace(shape, **wanted))
    return weights._replace(network=network, params=params)


def warn_of_model_keys(config: Config, stored: Architecture, chosen: Collection[str]) -> None:
    """On resuming. The run may have begun with the very same keys, when they had no effect."""
    if wanted := _differences(config, stored, chosen)[0]:
        log.warning(
            f"The run goes on with the model that it began with, and not with {_listed(wanted)}. "
            "For that, pass another --workdir."
        )


def _differences(config: Config, shape: Architecture, chosen: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys that the user set, and the others that are set; as far as the model has other values."""
    is_set = {*changed_keys(config.model.architecture), *chosen}.intersection(vars(shape)) - set(DROPOUT_KEYS)
    values = {key: getattr(config.model, key) for key in vars(shape) if key in is_set}
    differing = {key: own for key, own in values.items() if own not in (getattr(shape, key), _value(shape, key), None)}
    # No shipped config for fine-tuning has a shape, so there any is the user's.
    wanted = {key: value for key, value in differing.items() if key in chosen or config.finetune.task}
    return wanted, {key: value for key, value in differing.items() if key not in wanted}


def _value(shape: Architecture, key: str) -> Any:
    if key == "family":
        return family_of(shape).model_type
    return shape.inner_size if key == "feed_forward" else getattr(shape, key)


def _why_not(key: str, value: Any, shape: Architecture, config: Config) -> str | None:
    if key == "init_std":  # of the new heads
        return None
    if key == "pooling" and config.task == "embed":
        return "Set finetune.pooling instead"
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


def warn_of_unused_keys(config: Config) -> None:
    """Those that earlier releases took without a word, and so cannot be refused."""
    for name, own in subtask_configs(config).items() if config.tasks else {"": config}.items():
        task, unused = task_of(own), []
        if own.task != "seq2seq":  # which refuses them
            read = {*get_type_hints(task.config_type), *RUN_KEYS} if own.finetune.task else set()
            read |= {"negatives", "miner"} if own.task == "rerank" else set()
            unused += [f"finetune.{key}" for key in changed_keys(own.finetune) if key not in read]
        if own.finetune.task and not name:
            unused += [f"pretrain.{key}" for key in changed_keys(own.pretrain) if key != "teacher"]
            unused += [f"vocab.{key}" for key in changed_keys(own.vocab)]
        if own.task in ("tag", "span") and own.model.pooling == "mean" and not config.tasks:
            log.info(f"model.pooling has no bearing on `{own.task}`, which answers for each token.")
        if unused:
            where = f" of the task `{name}`" if name else ""
            log.warning(f"`{own.task}` has no use for {', '.join(unused)}{where}. Unset that.")


def _listed(values: dict[str, Any]) -> str:
    return ", ".join(f"model.{key}={_spelt(value)}" for key, value in values.items())


def _spelt(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
