"""Several tasks on one encoder. Each step takes a batch of every task, and the loss is their weighted sum.

The tasks' batches differ in their rows and lengths. To travel as one `Batch`, each is reshaped to [groups, rows, ...],
with a group for each device and micro-batch, and its keys are prefixed with the task's name.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jbert.config import Config
from jbert.config.convert import changed_keys
from jbert.errors import UserError
from jbert.tasks.base.finetune import FinetuneTask
from jbert.tasks.base.task import FINETUNING_KEYS, Part, Setup, Task, model_kind
from jbert.tasks.base.tuning import layer_scales
from jbert.tasks.subtasks import SHARED_KEYS, subtasks
from jbert.tokenizer import Tokenizer
from jbert.types import Batch, DropoutKey, Params, Stats

HEADS = "heads"  # the key, beside the shared encoder, under which each task's parameters are stored by its name


class Multitask(Task):
    """Several tasks that share an encoder. Each draws the masks and dropout that it would draw alone."""

    name, section = "multitask", "tasks"
    other_keys = (*FINETUNING_KEYS, *(f"finetune.{key}" for key in SHARED_KEYS))
    reads_pooling = True

    def __init__(self, config: Config, setup: Setup) -> None:
        self.config, self.setup, self.tokenizer = config, setup, setup.tokenizer
        self.tasks = {
            name: task_type.from_config(task_config, dataclasses.replace(setup, seq_len=task_config.train.seq_len))
            for name, (task_type, task_config) in subtasks(config).items()
        }
        self.network = next(task.network for task in self.tasks.values() if isinstance(task, FinetuneTask))
        self.logits_per_token = max(task.logits_per_token for task in self.tasks.values())
        self.loss_weights = {
            f"{name}/{term}": config.tasks[name].weight * weight
            for name, task in self.tasks.items()
            for term, weight in {task.name: 1, **task.loss_weights}.items()
        }

    @classmethod
    def from_config(cls, config: Config, setup: Setup) -> Self:
        return cls(config, setup)

    @classmethod
    def used_keys(cls, config: Config) -> set[str]:
        stray = [f"data.{key}" for key in changed_keys(config.data) if key not in ("tokenizer", "keep_overlap")]
        stray += [name for key in changed_keys(config.finetune) if (name := f"finetune.{key}") not in cls.other_keys]
        if stray:
            raise UserError(f"{stray[0]} belongs to one task. Set tasks.NAME.{stray[0]} instead.")
        keys = set(cls.other_keys)
        for name, (task, task_config) in subtasks(config).items():
            keys |= {f"tasks.{name}.{key}" for key in task.used_keys(task_config)}
        return keys

    @classmethod
    def check_config(cls, config: Config) -> None:
        super().check_config(config)
        for name, (task, task_config) in subtasks(config).items():
            if model_kind(config.model) not in task.model_kinds:
                raise UserError(f"{config.init} is no masked language model. Leave out the task `{name}`.")
            task_config.check_shape()
            task.check_config(task_config)

    @classmethod
    def check_batches(cls, config: Config, row_shards: int) -> None:
        for name, (task_type, task_config) in subtasks(config).items():
            try:
                task_type.check_batches(task_config, row_shards)
            except UserError as error:
                raise UserError(str(error).replace("train.batch_size", f"tasks.{name}.batch_size")) from None

    @classmethod
    def checked_tokenizer(cls, config: Config, tokenizer: Tokenizer) -> Tokenizer:
        for task_type, task_config in subtasks(config).values():
            tokenizer = task_type.checked_tokenizer(task_config, tokenizer)
        return tokenizer

    def init(self, key: jax.Array) -> Params:
        by_task = {name: task.init(key) for name, task in self.tasks.items()}
        # The encoders are merged, since only some tasks have a pooler.
        shared = {path: value for tree in by_task.values() for path, value in flatten_dict(tree.pop("encoder")).items()}
        return {"encoder": unflatten_dict(shared), HEADS: by_task}

    def task_params(self, name: str, params: Params) -> Params:
        """Return one task's parameters, laid out as if it ran alone."""
        flat = flatten_dict({"encoder": params["encoder"], **params[HEADS][name]})
        return dict(unflatten_dict({path: flat[path] for path in self._paths[name]}))

    @functools.cached_property
    def _paths(self) -> dict[str, list[tuple[str, ...]]]:
        shapes = {name: jax.eval_shape(task.init, jax.random.key(0)) for name, task in self.tasks.items()}
        return {name: list(flatten_dict(tree)) for name, tree in shapes.items()}

    def rate_scales(self, params: Params) -> Any:
        return layer_scales(self.config.finetune, self.setup.architecture.layers, params)

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        prepared = {name: task.prepare(task_batch(batch, name), key) for name, task in self.tasks.items()}
        return joined(prepared, batch.size)

    def loss(self, params: Params, batch: Batch, key: DropoutKey | None) -> Stats:
        return {
            f"{name}/{metric}": stat
            for name, task in self.tasks.items()
            for metric, stat in task.loss(self.task_params(name, params), task_batch(batch, name), key).items()
        }

    def flops_per_token(self, seq_len: int) -> float:
        """Return a rough mean, as if the tasks had equally many tokens."""
        return float(np.mean([task.flops_per_token(min(seq_len, task.setup.seq_len)) for task in self.tasks.values()]))

    def parts(self, params: Params) -> dict[str, Part]:
        return {name: task.parts(self.task_params(name, params))["encoder"] for name, task in self.tasks.items()}

    def usage(self, model: str, config: Config, inputs: Mapping[str, Any]) -> dict[str, str]:
        return {"Use it": f"predict --model={model} --input=FILE --output=predictions.jsonl"}

    def describe(self) -> str:
        return " + ".join(f"{entry.weight:g} x {name}" for name, entry in self.config.tasks.items())


def joined(batches: Mapping[str, Batch], groups: int) -> Batch:
    def named(field: str) -> dict[str, Any]:
        return {
            f"{name}/{key}": value for name, batch in batches.items() for key, value in getattr(batch, field).items()
        }

    fields = named("streams"), named("target_positions"), named("targets"), named("weights")
    folded: Batch = jax.tree.map(lambda rows: rows.reshape(groups, -1, *rows.shape[1:]), Batch(*fields))
    return folded


def task_batch(batch: Batch, name: str) -> Batch:
    def select(named: Mapping[str, Any]) -> dict[str, Any]:
        return {key.partition("/")[2]: value for key, value in named.items() if key.partition("/")[0] == name}

    parts = Batch(select(batch.streams), select(batch.target_positions), select(batch.targets), select(batch.weights))
    unfolded: Batch = jax.tree.map(lambda rows: rows.reshape(math.prod(rows.shape[:2]), *rows.shape[2:]), parts)
    return unfolded
