"""Several tasks on one encoder. Each step takes a batch of every task, and the loss is their weighted sum.

The tasks' batches differ in their rows and lengths. To travel as one `Batch`, each is folded into as many groups of
rows as there are devices and micro-batches, and its names get the task's before them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from jbert import sharding
from jbert.config import Compute, Config, FinetuneConfig
from jbert.config.sections import MULTITASK
from jbert.config.subtasks import SHARED_KEYS, subtask_configs
from jbert.errors import UserError
from jbert.tasks.base.finetune import layer_scales
from jbert.tasks.base.task import Dataset, Part, Setup, Task, TaskData
from jbert.tokenizer import Tokenizer
from jbert.training.loop import Stage
from jbert.training.phases import Phase
from jbert.training.step import Trainer
from jbert.types import Batch, DropoutKey, Params, Stats

HEADS = "heads"  # in the parameters, beside the encoder: each task's own, under its name
MEAN = "mean"  # the metric: each labelled task's own, weighted as their losses are


def subtasks(config: Config) -> dict[str, tuple[type[Task], Config]]:
    from jbert.tasks import task_of  # whose table holds this task

    configs = subtask_configs(config)
    for name, own in configs.items():
        if config.tasks[name].task in ("embed", "rerank", "seq2seq", MULTITASK):
            raise UserError(
                f"`{config.tasks[name].task}` cannot train beside other tasks. "
                f"Set tasks.{name}.task to classify, choice, span, tag or mlm."
            )
        if own.task != config.tasks[name].task:
            raise UserError(f"{config.init} is no masked language model. Leave out the task `{name}`.")
    if not any(own.finetune.task for own in configs.values()):
        raise UserError("None of the tasks has labels. To train on several corpora, pass --config=continue.")
    if not any(own.weight for own in config.tasks.values()):
        raise UserError("Every task has the weight 0, so nothing would be learnt. Raise one.")
    return {name: (task_of(own), own) for name, own in configs.items()}


class Multitask(Task):
    """Its tasks draw their masks and dropout as each would alone."""

    name, section = MULTITASK, "tasks"

    def __init__(self, config: Config, setup: Setup) -> None:
        self.config, self.setup, self.tokenizer = config, setup, setup.tokenizer
        self.tasks = {
            name: kind.from_config(own, dataclasses.replace(setup, seq_len=own.train.seq_len))
            for name, (kind, own) in subtasks(config).items()
        }
        self.network = next(task.network for task in self.tasks.values() if task.name != "mlm")
        self.logits_per_token = max(task.logits_per_token for task in self.tasks.values())
        self.loss_weights = {
            f"{name}/{term}": config.tasks[name].weight * weight
            for name, task in self.tasks.items()
            for term, weight in {task.name: 1, **task.loss_weights}.items()
        }

    @classmethod
    def from_config(cls, config: Config, setup: Setup) -> Self:
        return cls(config, setup)

    def with_compute(self, compute: Compute) -> Self:
        return type(self)(self.config, dataclasses.replace(self.setup, compute=compute))

    @classmethod
    def find_data(cls, config: Config) -> TaskData:
        return _SeveralData(config)

    @classmethod
    def check_batches(cls, config: Config, row_shards: int) -> None:
        for name, (kind, own) in subtasks(config).items():
            try:
                kind.check_batches(own, row_shards)
            except UserError as error:
                raise UserError(str(error).replace("train.batch_size", f"tasks.{name}.batch_size")) from None

    @classmethod
    def checked_tokenizer(cls, config: Config, tokenizer: Tokenizer) -> Tokenizer:
        for kind, own in subtasks(config).values():
            tokenizer = kind.checked_tokenizer(own, tokenizer)
        return tokenizer

    def init(self, key: jax.Array) -> Params:
        each = {name: task.init(key) for name, task in self.tasks.items()}
        # Only some tasks have a pooler.
        shared = {path: value for own in each.values() for path, value in flatten_dict(own.pop("encoder")).items()}
        return {"encoder": unflatten_dict(shared), HEADS: each}

    def own_params(self, name: str, params: Params) -> Params:
        """As the task has them when it runs alone."""
        found = flatten_dict({"encoder": params["encoder"], **params[HEADS][name]})
        return dict(unflatten_dict({path: found[path] for path in self._paths[name]}))

    @functools.cached_property
    def _paths(self) -> dict[str, list[tuple[str, ...]]]:
        shapes = {name: jax.eval_shape(task.init, jax.random.key(0)) for name, task in self.tasks.items()}
        return {name: list(flatten_dict(own)) for name, own in shapes.items()}

    def rate_scales(self, params: Params) -> Any:
        return layer_scales(self.config.finetune, self.setup.architecture.layers, params)

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        prepared = {name: task.prepare(own_batch(batch, name), key) for name, task in self.tasks.items()}
        return joined(prepared, batch.size)

    def loss(self, params: Params, batch: Batch, key: DropoutKey | None) -> Stats:
        return {
            f"{name}/{metric}": stat
            for name, task in self.tasks.items()
            for metric, stat in task.loss(self.own_params(name, params), own_batch(batch, name), key).items()
        }

    def flops_per_token(self, seq_len: int) -> float:
        """Roughly, as if the tasks had equally many tokens."""
        return float(np.mean([own.flops_per_token(min(seq_len, own.setup.seq_len)) for own in self.tasks.values()]))

    def parts(self, params: Params) -> dict[str, Part]:
        return {name: task.parts(self.own_params(name, params))["encoder"] for name, task in self.tasks.items()}

    def describe(self) -> str:
        return " + ".join(f"{own.weight:g} x {name}" for name, own in self.config.tasks.items())


def joined(batches: Mapping[str, Batch], groups: int) -> Batch:
    def named(field: str) -> dict[str, Any]:
        return {f"{name}/{key}": value for name, own in batches.items() for key, value in getattr(own, field).items()}

    fields = named("streams"), named("target_positions"), named("targets"), named("weights")
    folded: Batch = jax.tree.map(lambda rows: rows.reshape(groups, -1, *rows.shape[1:]), Batch(*fields))
    return folded


def own_batch(batch: Batch, name: str) -> Batch:
    def own(named: Mapping[str, Any]) -> dict[str, Any]:
        return {key.partition("/")[2]: value for key, value in named.items() if key.partition("/")[0] == name}

    parts = Batch(own(batch.streams), own(batch.target_positions), own(batch.targets), own(batch.weights))
    unfolded: Batch = jax.tree.map(lambda rows: rows.reshape(math.prod(rows.shape[:2]), *rows.shape[2:]), parts)
    return unfolded


class _SeveralData(TaskData):
    def __init__(self, config: Config) -> None:
        self._data = {name: kind.find_data(own) for name, (kind, own) in subtasks(config).items()}

    def check(self, config: Config, tokenizer: Tokenizer | None) -> Tokenizer | None:
        for name, (_, own) in subtasks(config).items():
            self._data[name].check(own, tokenizer)
        return tokenizer

    def complete_config(self, config: Config, tokenizer: Tokenizer) -> Config:
        """The epochs are those of the labelled task that has the most steps in one. The others go round more often."""
        done = {}
        for name, (_, own) in subtasks(config).items():
            own.check_shape()
            done[name] = self._data[name].complete_config(own, tokenizer)
        labelled = {name: own for name, own in done.items() if own.finetune.task}
        metrics = [MEAN, *(f"{name}/{own.finetune.metric}" for name, own in labelled.items())]
        if config.finetune.metric not in (None, *metrics):
            raise UserError(
                f"finetune.metric cannot be {config.finetune.metric} here. Choose from: {', '.join(metrics)}; "
                "tasks.NAME.finetune.metric chooses a task's own."
            )
        longest = max(labelled.values(), key=lambda own: (own.train.last_step, own.train.eval_every))
        found = {name: _own_keys(own.finetune) for name, own in done.items()}
        return dataclasses.replace(
            config,
            tasks={name: dataclasses.replace(own, finetune=found[name]) for name, own in config.tasks.items()},
            finetune=dataclasses.replace(config.finetune, metric=config.finetune.metric or MEAN),
            optimizer=longest.optimizer,
            train=dataclasses.replace(longest.train, batch_size=config.train.batch_size, seq_len=config.train.seq_len),
        )

    def open(self, config: Config, setup: Setup, mesh: Mesh, length_multiple: int) -> Dataset:
        task, configs = Multitask(config, setup), subtask_configs(config)
        each = {
            name: data.open(configs[name], task.tasks[name].setup, mesh, length_multiple)
            for name, data in self._data.items()
        }
        stages = {name: own.stages[0] for name, own in each.items()}
        groups = sharding.row_shards(mesh) * (config.train.micro_batches or 1)

        def rows(numbers: np.ndarray) -> Batch:
            def own_rows(stage: Stage) -> Batch:
                count = stage.phase.batch_size // groups
                return stage.rows((numbers[:, None] * count + np.arange(count)).ravel())

            return joined({name: own_rows(stage) for name, stage in stages.items()}, len(numbers))

        phase = Phase(0, config.train.last_step, max(stage.phase.seq_len for stage in stages.values()), groups)
        summary = [
            (f"{name}: {label}", text)
            for name, own in each.items()
            for label, text in [("objective", task.tasks[name].describe()), *own.summary]
            if label != "best by"
        ]
        return Dataset(
            [Stage(phase, rows, _evaluation(task, stages, mesh))],
            [*summary, ("best by", f"held-out {config.finetune.metric}")],
            training_digests=[digest for own in each.values() for digest in own.training_digests],
            held_out_digests=[digest for own in each.values() for digest in own.held_out_digests],
            metric=config.finetune.metric,
            preview=[(f"{name}: {label}", text) for name, own in each.items() for label, text in own.preview],
            inputs={"tasks": {name: dict(own.inputs) for name, own in each.items()}},
        )


def _own_keys(finetune: FinetuneConfig) -> FinetuneConfig:
    return dataclasses.replace(finetune, task=None, **{key: getattr(FinetuneConfig, key) for key in SHARED_KEYS})


def _evaluation(
    task: Multitask, stages: Mapping[str, Stage], mesh: Mesh
) -> Callable[[Trainer, Params], dict[str, float]]:
    config = task.config
    weights = {name: own.weight for name, own in config.tasks.items() if own.task != "mlm"}

    @functools.cache
    def alone(name: str) -> Trainer:
        """Only to evaluate."""
        own, micro_batches = task.tasks[name], config.train.micro_batches
        return Trainer(
            own, optax.identity(), lambda _: 0, mesh, micro_batches, config.seed, task.setup.compute.precision
        )

    def evaluate(_: Trainer, params: Params) -> dict[str, float]:
        line = {
            key.replace("eval/", f"eval/{name}/", 1): value
            for name, stage in stages.items()
            for key, value in stage.evaluate(alone(name), task.own_params(name, params)).items()
        }
        scores = [line[f"eval/{name}/{config.tasks[name].finetune.metric}"] for name in weights]
        mean = np.average(scores, weights=list(weights.values()) if any(weights.values()) else None)
        return {f"eval/{MEAN}": float(mean), **line}

    return evaluate
