"""Sequence classification: a text or a pair of texts gets a class, several labels or a number."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jbert.config.values import Output
from jbert.data.checks.labels import Vector, check_classes, kind_of_output, read_numbers, split_labels
from jbert.data.labelled.labels import Probabilities, labels_seen, read_label_names, require_distinct, softmax
from jbert.data.labelled.texts import TextExample, read_texts
from jbert.data.rows.sequences import SequenceGroup, show_tokens
from jbert.errors import UserError
from jbert.models.heads import Head, LabelHead
from jbert.scoring import classes
from jbert.scoring.intervals import Resampled
from jbert.tasks.base.finetune import Breakdown, LabelsConfig, Prediction, Query
from jbert.tasks.base.labels import LabelTask
from jbert.tasks.base.texts import text_and_pair

log = logging.getLogger(__name__)

_METRICS = {"class": ("accuracy", "f1", "matthews"), "labels": ("f1", "accuracy"), "number": ("pearson", "spearman")}
_PROBLEM_TYPES = {
    "class": "single_label_classification",
    "labels": "multi_label_classification",
    "number": "regression",
}
_MOST_CONFUSED_CLASSES = 1000  # With more classes, there is no confusion matrix.


@dataclasses.dataclass(frozen=True)
class ClassifyConfig(LabelsConfig):
    """The keys of `finetune` that classification reads."""

    output: Output | None = None
    class_weights: tuple[str, ...] = ()


class Classify(LabelTask[TextExample]):
    """Classification, multi-label classification or regression, as `output` says."""

    name = "classify"
    config_type = ClassifyConfig
    pipeline = "text-classification"
    read = staticmethod(read_texts)

    @staticmethod
    def example(value: Any, place: str) -> TextExample:
        return TextExample(place, None, *text_and_pair(value, place), None)

    @staticmethod
    def complete_config(config: ClassifyConfig, examples: Sequence[TextExample]) -> ClassifyConfig:
        raw_labels = [example.label if example.label is not None else () for example in examples]
        config = dataclasses.replace(config, output=config.output or kind_of_output(raw_labels, bool(config.labels)))
        if config.output == "number" and config.class_weights:
            raise UserError("The labels are numbers, which have no classes to weigh. Unset finetune.class_weights.")
        if config.output == "number":
            return dataclasses.replace(config, labels=config.labels[:1] or ("number",))
        require_distinct(config.labels)
        label_sets = [_labels_of(example, config) for example in examples]
        check_classes(label_sets, bool(config.labels))
        if isinstance(first := examples[0].label, Vector):
            return dataclasses.replace(config, labels=config.labels or tuple(map(str, range(first.width))))
        return dataclasses.replace(
            config, labels=config.labels or labels_seen([name for names in label_sets for name in names])
        )

    @classmethod
    def head(cls, config: ClassifyConfig) -> Head:
        return Head(cls.name, len(config.labels), LabelHead, pooled=True, dropout=True, global_tokens="first_token")

    @staticmethod
    def read_settings(settings: Mapping[str, Any], outputs: int | None) -> dict[str, Any]:
        labels = read_label_names(settings, outputs)
        named = [output for output, problem in _PROBLEM_TYPES.items() if problem == settings.get("problem_type")]
        by_size = "number" if len(labels) == 1 else "class"
        return {"labels": labels, "output": named[0] if named else by_size}

    def write_settings(self) -> dict[str, Any]:
        return self.labels.settings() | {"problem_type": _PROBLEM_TYPES[self.config.output or "class"]}

    @property
    def is_multi_label(self) -> bool:
        return bool(self.config.output == "labels")

    def metrics(self) -> tuple[str, ...]:
        return _METRICS[self.config.output or "class"]

    def show(self, group: SequenceGroup) -> str:
        if self.config.output == "number":
            return super().show(group)
        names = [self.config.labels[index] for index in self.label_indices(group)]
        return f"{show_tokens(self.tokenizer, group[0].ids)}  ->  {', '.join(names) or 'no label'}"

    def count_labels(self, groups: Sequence[SequenceGroup]) -> str:
        if self.config.output != "number":
            return super().count_labels(groups)
        numbers = np.array([group[0].targets.item() for group in groups])
        return f"numbers from {numbers.min():g} to {numbers.max():g}, with a mean of {numbers.mean():.4g}"

    def label_indices(self, group: SequenceGroup) -> list[int]:
        targets = group[0].targets[0]
        return [int(targets[0])] if self.config.output == "class" else np.flatnonzero(targets).tolist()

    def check(self, examples: Sequence[TextExample]) -> None:
        self._gold(examples)

    def targets(self, examples: Sequence[TextExample]) -> np.ndarray:
        return self._gold(examples).astype(np.float32).reshape(len(examples), -1)

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        if self.config.output == "number":
            return (logits - targets)[:, 0] ** 2
        if self.is_multi_label:
            weights = jnp.where(targets > 0, self.class_weights(), 1)
            return (weights * optax.sigmoid_binary_cross_entropy(logits, targets)).mean(axis=-1)
        return super().losses(logits, targets)

    def queries(self, examples: Sequence[TextExample]) -> list[Query]:
        def to_probabilities(logits: list[np.ndarray]) -> Any:
            values = logits[0][0]
            if self.config.output == "number":
                return float(values[0])
            return Probabilities(self.labels, softmax(values) if self.config.output == "class" else _sigmoid(values))

        return [([tokens], to_probabilities) for tokens in self._sequences_of(examples)]

    def mean(self, outputs: Sequence[Any]) -> Any:
        if self.config.output == "number" and all(isinstance(output, float) for output in outputs):
            return float(np.mean(outputs))
        return self.labels.mean(outputs)

    def predict(self, example: TextExample, mean: Any) -> Prediction:
        if self.config.output == "number":
            return {"number": mean}
        names, top = self.config.labels, self.setup.top_labels
        if top is None:
            probabilities = dict(zip(names, mean.tolist(), strict=True))
        else:
            likeliest = np.argpartition(-mean, min(top, len(names)) - 1)[:top].tolist()
            likeliest.sort(key=lambda index: (-mean[index], index))
            probabilities = {names[index]: float(mean[index]) for index in likeliest}
        if self.is_multi_label:
            return {"labels": [names[index] for index in np.flatnonzero(mean > 0.5)], "probabilities": probabilities}
        best = int(mean.argmax())
        return {"label": names[best], "probability": float(mean[best]), "probabilities": probabilities}

    def score(self, examples: Sequence[TextExample], predictions: Sequence[Prediction]) -> dict[str, float]:
        gold, predicted = self._gold(examples), self._predicted(predictions)
        if not self.is_multi_label and len(set(predicted.tolist())) == 1 < len(set(gold.tolist())):
            answer = predictions[0].get("number", predictions[0].get("label"))
            log.warning(
                f"The model answers `{answer}` to all {len(predicted):,} examples. If that lasts, try a lower "
                "optimizer.learning_rate, more finetune.epochs or another seed."
            )
        return self._scores(gold, predicted)

    def resampled_scores(self, examples: Sequence[TextExample], predictions: Sequence[Prediction]) -> Resampled:
        gold, predicted = self._gold(examples), self._predicted(predictions)
        return lambda rows: self._scores(gold[rows], predicted[rows])

    def breakdown(self, examples: Sequence[TextExample], predictions: Sequence[Prediction]) -> Breakdown:
        if self.config.output == "number":
            return Breakdown()
        gold, predicted, names = self._gold(examples), self._predicted(predictions), self.config.labels
        rows = classes.class_rows(gold, predicted, names)
        if self.is_multi_label or len(names) > _MOST_CONFUSED_CLASSES:
            return Breakdown(rows)
        return Breakdown(rows, (names, classes.confusion(gold, predicted, len(names))))

    def _scores(self, gold: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
        if self.config.output == "number":
            return classes.number_scores(gold, predicted)
        if self.is_multi_label:
            return classes.multi_label_scores(gold, predicted)
        return classes.class_scores(gold, predicted, self.config.labels, 1 if len(self.config.labels) == 2 else None)

    def _predicted(self, predictions: Sequence[Prediction]) -> np.ndarray:
        if self.config.output == "number":
            return np.array([prediction["number"] for prediction in predictions])
        if self.is_multi_label:
            return self._vectors([[self.labels.index(name, "") for name in answer["labels"]] for answer in predictions])
        return np.array([self.labels.index(prediction["label"], "") for prediction in predictions])

    def _gold(self, examples: Sequence[TextExample]) -> np.ndarray:
        if self.config.output == "number":
            return np.array(read_numbers([(example.place, str(example.label)) for example in examples], None))
        chosen = list(map(self._gold_indices, examples))
        return np.array([index for (index,) in chosen]) if self.config.output == "class" else self._vectors(chosen)

    def _gold_indices(self, example: TextExample) -> list[int]:
        names = _labels_of(example, self.config)
        if not isinstance(example.label, Vector):
            return [self.labels.index(name, example.place) for name in names]
        if example.label.width != len(self.config.labels):
            raise UserError(
                f"{example.place}: the 0/1 vector has {example.label.width} entries, and there are "
                f"{len(self.config.labels)} labels. Give it one for each: {', '.join(self.config.labels[:30])}."
            )
        return list(map(int, names))

    def _vectors(self, chosen: Sequence[Sequence[int]]) -> np.ndarray:
        vectors = np.zeros((len(chosen), len(self.config.labels)), bool)
        for row, indices in zip(vectors, chosen, strict=True):
            row[list(indices)] = True
        return vectors


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits.astype(np.float64) / 2)


def _labels_of(example: TextExample, config: ClassifyConfig) -> Sequence[str]:
    if isinstance(example.label, str):
        return split_labels(example.label) if config.output == "labels" else [example.label]
    if config.output != "labels" and len(example.label or ()) != 1:
        raise UserError(
            f"{example.place}: the model gives one class, and here are {len(example.label or ())}. Keep one."
        )
    return example.label or ()
