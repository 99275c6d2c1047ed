"""No setting is ignored: one that a run cannot use is applied to its first model, or refused."""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any, get_type_hints

from jbert.config import Architecture, Config, GrowConfig
from jbert.config.config import RUN_KEYS
from jbert.config.convert import flatten, to_config
from jbert.config.loading import Shipped, read_config, shipped_names
from jbert.config.model import DROPOUT_KEYS
from jbert.config.sections import DistillConfig
from jbert.config.subtasks import changed_keys, subtask_configs
from jbert.errors import UserError
from jbert.families import family_of
from jbert.loading.weights import Weights
from jbert.models.derive import with_blocks
from jbert.tasks import task_of
from jbert.training.workdir import Workdir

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


def refuse_unused_keys(config: Config, shipped: Shipped | None = None, workdir: Workdir | None = None) -> None:
    """Refuse a key that the task does not read, unless its value is the default or comes from a shipped config.

    A config made in Python does not say which those are, so any counts. A run that has begun keeps what it began with.
    """
    values = flatten(dataclasses.asdict(config))
    unused: dict[str, str] = {}  # each key with its task
    for name, alone in subtask_configs(config).items() if config.tasks else {"": config}.items():
        keys = _unused_keys(alone)
        unused |= {f"tasks.{name}.{key}": alone.task for key in keys if f"tasks.{name}.{key}" in values}
        unused |= {} if name else dict.fromkeys(keys, alone.task)
        if alone.task in ("tag", "span") and alone.model.pooling == "mean" and not name:
            log.info(f"model.pooling has no bearing on `{alone.task}`, which answers for each token.")
    if not unused:
        return
    sources = [*map(to_config, shipped.values())] if shipped else [read_config(name, {}) for name in shipped_names()]
    if workdir and workdir.has_checkpoint:
        sources.append(workdir.config())
    known = [flatten(dataclasses.asdict(source)) for source in sources]
    for key, task in unused.items():
        if all(source.get(key) != values[key] for source in known):
            raise UserError(f"The task `{task}` has no use for {key}={_spelt(values[key])}. Leave it unset.")


def _unused_keys(config: Config) -> list[str]:
    """Return the keys that differ from their defaults, and that neither the task nor the run reads."""
    task = task_of(config)
    if config.task == "seq2seq":  # `Config` refuses its keys
        return []
    read = {f"{task.section}.{key}" for key in get_type_hints(task.config_type)}
    if config.finetune.task:
        read |= {f"finetune.{key}" for key in RUN_KEYS}
    else:
        read |= {"pretrain.nsp", *(f"vocab.{key}" for key in vars(config.vocab))}  # a task without pairs turns NSP off
    if config.task == "rerank":
        read |= {"finetune.negatives", "finetune.miner"}
    if config.pretrain.teacher:  # who gives the first layers, even if nothing else is learnt from it
        read |= {f"pretrain.{key}" for key in get_type_hints(DistillConfig)}
    sections = {"pretrain": config.pretrain, "finetune": config.finetune, "vocab": config.vocab}
    changed = [f"{name}.{key}" for name, section in sections.items() for key in changed_keys(section)]
    return [key for key in changed if key not in read]


def _listed(values: dict[str, Any]) -> str:
    return ", ".join(f"model.{key}={_spelt(value)}" for key, value in values.items())


def _spelt(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
