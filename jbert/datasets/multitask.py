"""The data of a multi-task run. Each step has a batch of every task."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
import optax
from jax.sharding import Mesh

from jbert import sharding
from jbert.config import Config, FinetuneConfig
from jbert.datasets.dataset import Context, Dataset, TaskData
from jbert.errors import UserError
from jbert.tasks.base.finetune import FinetuneTask
from jbert.tasks.multitask import Multitask, joined
from jbert.tasks.subtasks import SHARED_KEYS, subtask_config
from jbert.tokenizer import Tokenizer
from jbert.training.loop import StageData
from jbert.training.stages import plan_stages
from jbert.training.step import Trainer
from jbert.types import Batch, Params

MEAN = "mean"  # the metric: each labelled task's own, weighted as their losses are


class MultitaskData(TaskData):
    """Each task's data, as it would be if the task ran alone."""

    def __init__(self, config: Config, find_data: Callable[[Config], TaskData]) -> None:
        self._data = {name: find_data(subtask_config(config, name)) for name in config.tasks}

    def check(self, config: Config, tokenizer: Tokenizer | None) -> None:
        for name, data in self._data.items():
            data.check(subtask_config(config, name), tokenizer)

    def complete_config(self, config: Config, tokenizer: Tokenizer) -> Config:
        """The epochs are those of the labelled task that has the most steps in one. The others go round more often."""
        done = {
            name: data.complete_config(subtask_config(config, name), tokenizer) for name, data in self._data.items()
        }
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

    def open(self, context: Context) -> Dataset:
        config, task, mesh, each = context.config, cast(Multitask, context.task), context.mesh, {}
        for name, data in self._data.items():
            alone = subtask_config(config, name)
            each[name] = data.open(Context(alone, task.tasks[name], plan_stages(alone), *context[3:6]))
        stages = {name: dataset.stage_data[0] for name, dataset in each.items()}
        groups = sharding.row_shards(mesh) * (config.train.micro_batches or 1)

        def rows(numbers: np.ndarray) -> Batch:
            def own_rows(data: StageData) -> Batch:
                count = data.stage.batch_size // groups
                return data.rows((numbers[:, None] * count + np.arange(count)).ravel())

            return joined({name: own_rows(stage) for name, stage in stages.items()}, len(numbers))

        stage = context.only_stage(groups, max(data.stage.seq_len for data in stages.values()))
        summary = [
            (f"{name}: {label}", text)
            for name, own in each.items()
            for label, text in [("objective", task.tasks[name].describe()), *own.summary]
            if label != "best by"
        ]
        return Dataset(
            [StageData(stage, rows, _evaluation(task, stages, mesh))],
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
    task: Multitask, stages: Mapping[str, StageData], mesh: Mesh
) -> Callable[[Trainer, Params], dict[str, float]]:
    config = task.config
    weights = {name: own.weight for name, own in config.tasks.items() if isinstance(task.tasks[name], FinetuneTask)}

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
