"""The data of a fine-tuning task: labelled examples, as packed rows."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from jbert import sharding
from jbert.config import Architecture, Config
from jbert.config.convert import part_of
from jbert.data.labelled.columns import FIELDS, Inputs
from jbert.data.labelled.spans import first_unanswerable
from jbert.data.labelled.splits import key_of, read_splits, without_overlap
from jbert.data.labelled.texts import RowExample
from jbert.data.rows.example_rows import ExampleRows, steps_per_epoch
from jbert.data.rows.sequences import SequenceGroup, shown_among
from jbert.datasets.dataset import Context, Dataset, TaskData, example_dataset
from jbert.errors import UserError
from jbert.inference.placed import Predictor
from jbert.models.sizes import encoder_flops_per_token
from jbert.tasks.base.finetune import FinetuneTask
from jbert.tasks.base.task import Setup
from jbert.tokenizer import Tokenizer
from jbert.training.held_out import HeldOut, HeldOutSet, Metrics
from jbert.types import Params

Held = TypeVar("Held")  # a held-out set's examples
Item = TypeVar("Item")

# Smaller models need a higher rate and more epochs. Each rate is for models up to that hidden size.
_RATES = {128: 3e-4, 256: 1e-4, 512: 5e-5, 768: 3e-5, math.inf: 2e-5}
_PRE_NORM_RATES = {128: 1e-3, 256: 3e-4, 512: 1e-4, 768: 5e-5, math.inf: 3e-5}
_FEATURES_RATE = 3e-3
_UNTRAINED = ("place", "written")  # the fields of an example that its digest leaves out
EPOCHS, _SMALL_EPOCHS, _BASE_WIDTH = 3, 4, 768


def default_rate(model: Architecture) -> float:
    """Return the fine-tuning rate for a model. An encoder that was trained with pre-norm layers needs a higher one."""
    rates = _PRE_NORM_RATES if model.norm_first and not (model.causal or model.decoder_layers) else _RATES
    return next(rate for width, rate in rates.items() if model.hidden <= width)


class LabelledData(TaskData):
    """Training and held-out examples, read whole."""

    def __init__(self, task_type: type[FinetuneTask[Any]], config: Config) -> None:
        self._task_type, self._splits = task_type, read_splits(task_type.read, config.data, config.finetune.labels)
        self._groups: list[SequenceGroup] = []  # the training examples as tokens, once there is a tokenizer

    @property
    def untrained(self) -> list[Any]:
        """The examples that are held out or in the test set."""
        return [example for examples in (*self._splits.held_out.values(), self._splits.test) for example in examples]

    def leave_out(self, others: Sequence[Any]) -> None:
        """Leave out the examples that other tasks hold out. A single text also counts as each example that has it."""
        keys = set(map(key_of, others))
        parts = {(text,) for key in keys for text in key}
        wholes = {key for key in map(key_of, self._splits.train) if any((text,) in keys for text in key)}
        train = without_overlap(self._splits.train, keys | parts | wholes, "held out by another task")
        self._splits = self._splits._replace(train=train)

    def complete_config(self, config: Config, tokenizer: Tokenizer) -> Config:
        deciding = [*next(iter(self._splits.held_out.values())), *self._splits.test]
        is_open = config.finetune.no_answer is None and not first_unanswerable(self._splits.given_for_training)
        if is_open and (place := first_unanswerable(deciding)):
            raise UserError(
                f"{place}: the question has no answer, and every training question has one. Train on such questions "
                "too, or pass --config.finetune.no_answer=false to have them scored as wrong."
            )
        task_config: Any = part_of(config.finetune, self._task_type.config_type)
        task_config = self._task_type.complete_config(task_config, self._splits.given_for_training)
        task = self._task_type(task_config, Setup(config.model.architecture, tokenizer, config.train.seq_len))
        for examples in self._splits.held_out.values():
            task.check(examples)
        if isinstance(self._splits.train[0], RowExample):
            _try_scoring(task, self._splits.held_out.values())
        self._groups = task.training_sequences(self._splits.train)
        task.log_notes()
        finetune = replace(config.finetune, **vars(task.balanced_config(self._groups)))
        return with_defaults(replace(config, finetune=finetune), task.metrics(), len(self._groups))

    def open(self, context: Context) -> Dataset:
        config, splits, groups, train = context.config, self._splits, self._groups, context.config.train
        rows = example_rows(groups, self._task_type.name, context)
        shape = rows.shape
        task = self._task_type.from_config(config, replace(context.task.setup, top_labels=1))
        predictor = Predictor(task, context.mesh)
        steps, tokens = train.last_step, sum(len(sequence.ids) for group in groups for sequence in group)
        epochs = steps / steps_per_epoch(len(groups), train.batch_size)
        fill = tokens * epochs / (steps * shape.rows * shape.length)
        summary = [
            ("steps", f"{steps:,} of {train.batch_size} sequences, in {shape.rows} x {shape.length} ({fill:.0%} full)"),
            ("examples", f"{len(splits.train):,} ({len(groups):,} sequences, {tokens:,} tokens), {epochs:.3g} epochs"),
            *(("held out", f"{name}: {len(examples):,} examples") for name, examples in splits.held_out.items()),
        ]
        preview = [("columns", columns)] if (columns := _columns(splits.inputs)) else []
        preview += [("example", task.show(groups[number])) for number in shown_among(len(groups))]
        if counts := task.count_labels(groups):
            preview.append(("labels", counts))
        return example_dataset(
            context,
            (shape.rows, shape.length),
            rows,
            scored_sets(splits.held_out, lambda params, held: task.score(held, predictor.predict(params, held))),
            summary,
            training_digests=[digest_of(splits.train)],
            held_out_digests=list(map(digest_of, splits.held_out.values())),
            preview=preview,
            inputs=splits.inputs,
        )


def _try_scoring(task: FinetuneTask[Any], held_out: Iterable[Sequence[Any]]) -> None:
    """Score random logits with a user's task, so that a mistake in it shows now and not after an epoch."""
    for examples in held_out:
        task.targets(examples)
        logits = np.random.default_rng(0).standard_normal((len(examples), task.network.heads[0].outputs), np.float32)
        scores = task.score(examples, list(map(task.predict, examples, logits)))
        if isinstance(task.metrics(), str) or not isinstance(scores, Mapping) or set(task.metrics()) - scores.keys():
            raise UserError(
                f"`metrics` gives {task.metrics()!r}, and `score` {repr(scores)[:100]}. "
                "Return a tuple of names from the one, and a dict that has those from the other."
            )


def example_rows(groups: Sequence[SequenceGroup], head: str, context: Context, apart: bool = False) -> ExampleRows:
    """Return the training rows, in the batch shape that suits this model and mesh."""
    config, train = context.config, context.config.train
    rows = ExampleRows(groups, head, train.batch_size, train.last_step, config.seed, apart)
    attention_cost = encoder_flops_per_token(config.model, 1) / encoder_flops_per_token(config.model, 0) - 1
    rows.lay_out(
        sharding.row_shards(context.mesh) * (train.micro_batches or 1), context.length_multiple, attention_cost
    )
    return rows


def scored_sets(held_out: Mapping[str, Held], score: Callable[[Params, Held], Metrics]) -> HeldOut:
    """Return the evaluator of these sets. The first alone gives the overall metrics, and so picks the checkpoint."""

    def held_out_set(weight: float, examples: Held) -> HeldOutSet:
        return HeldOutSet(weight, score=lambda params: score(params, examples))

    return HeldOut({name: held_out_set(number == 0, held_out[name]) for number, name in enumerate(held_out)})


def _columns(inputs: Inputs) -> str:
    columns = {field: inputs[field] for field in FIELDS if field in inputs}
    return "; ".join(f"{field}={name if isinstance(name, str) else ','.join(name)}" for field, name in columns.items())


def with_defaults(config: Config, metrics: Sequence[str], examples: int) -> Config:
    """Fill in the metric, the run's length and the learning rate, where the config leaves them open."""
    config = with_metric(config, metrics)
    config = with_length(config, examples, _SMALL_EPOCHS if config.model.hidden < _BASE_WIDTH else EPOCHS)
    return with_rate(config, _FEATURES_RATE if config.finetune.feature_layers else default_rate(config.model))


def with_metric(config: Config, metrics: Sequence[str], hint: str = "") -> Config:
    if (metric := config.finetune.metric) not in (None, *metrics):
        raise UserError(f"finetune.metric cannot be {metric} here. Choose from: {', '.join(metrics)}{hint}.")
    return replace(config, finetune=replace(config.finetune, metric=metric or metrics[0]))


def with_length(config: Config, examples: int, default_epochs: int) -> Config:
    train, epoch = config.train, steps_per_epoch(examples, config.train.batch_size)
    steps = train.steps or max(round((config.finetune.epochs or default_epochs) * epoch), 1)
    # Evaluate after each epoch, or about ten times in a run of many epochs.
    eval_every = min(train.eval_every, epoch * max(steps // epoch // 10, 1))
    return replace(config, train=replace(train, steps=steps, eval_every=eval_every, long_fraction=0))


def with_rate(config: Config, default: float) -> Config:
    if config.optimizer.learning_rate is not None:
        return config
    return replace(config, optimizer=replace(config.optimizer, learning_rate=default))


def spread(items: Sequence[Item], most: int) -> Sequence[Item]:
    """Return at most this many of the items, evenly spaced."""
    return items if len(items) <= most else [items[number * len(items) // most] for number in range(most)]


def digest_of(examples: Sequence[Any]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(ascii([value for name, value in example._asdict().items() if name not in _UNTRAINED]).encode())
    return digest.hexdigest()[:24]
