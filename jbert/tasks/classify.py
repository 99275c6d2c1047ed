"""A text or a pair of texts to a class, several labels or a number."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jbert.config.values import Output
from jbert.data.checks.labels import Vector, check_classes, kind_of_output, split_labels
from jbert.data.checks.numbers import read_numbers
from jbert.data.labelled.labels import Labels, Probabilities, labels_seen, read_label_names, require_distinct, softmax
from jbert.data.labelled.texts import TextExample, read_texts
from jbert.data.rows.preview import show_tokens
from jbert.data.rows.sequences import SequenceGroup
from jbert.errors import UserError
from jbert.models.heads import Head, LabelHead
from jbert.scoring import classes
from jbert.scoring.intervals import Resampled
from jbert.tasks.base.class_weights import BALANCED, balanced, by_class, parse_weights
from jbert.tasks.base.finetune import Breakdown, FinetuneTask, LabelsConfig, Prediction, Query, text_and_pair
from jbert.types import Batch

log = logging.getLogger(__name__)

_METRICS = {"class": ("accuracy", "f1", "matthews"), "labels": ("f1", "accuracy"), "number": ("pearson", "spearman")}
_PROBLEM_TYPES = {
    "class": "single_label_classification",
    "labels": "multi_label_classification",
    "number": "regression",
}
_MOST_CONFUSED_CLASSES = 1000  # that get a confusion matrix


@dataclasses.dataclass(frozen=True)
class ClassifyConfig(LabelsConfig):
    """The keys of `finetune` that classification reads."""

    output: Output | None = None
    class_weights: tuple[str, ...] = ()


class Classify(FinetuneTask[TextExample]):
    """Classification, multi-label classification or regression, as `output` says."""

    name = "classify"
    config_type = ClassifyConfig
    pipeline = "text-classification"
    read = staticmethod(read_texts)

    @staticmethod
    def example(given: Any, place: str) -> TextExample:
        return TextExample(place, None, *text_and_pair(given, place), None)

    @staticmethod
    def complete_config(config: ClassifyConfig, examples: Sequence[TextExample]) -> ClassifyConfig:
        given = [example.label if example.label is not None else () for example in examples]
        config = dataclasses.replace(config, output=config.output or kind_of_output(given, bool(config.labels)))
        if config.output == "number" and config.class_weights:
            raise UserError("The labels are numbers, which have no classes to weigh. Unset finetune.class_weights.")
        if config.output == "number":
            return dataclasses.replace(config, labels=config.labels[:1] or ("number",))
        require_distinct(config.labels)
        sets = [_labels_of(example, config) for example in examples]
        check_classes(sets)
        if isinstance(first := examples[0].label, Vector):
            return dataclasses.replace(config, labels=config.labels or tuple(map(str, range(first.width))))
        return dataclasses.replace(config, labels=config.labels or labels_seen([name for own in sets for name in own]))

    @classmethod
    def head(cls, config: ClassifyConfig) -> Head:
        return Head(cls.name, len(config.labels), LabelHead, pooled=True, dropout=True, global_tokens="first_token")

    @staticmethod
    def read_settings(settings: Mapping[str, Any], outputs: int | None) -> dict[str, Any]:
        labels = read_label_names(settings, outputs)
        named = [ours for ours, theirs in _PROBLEM_TYPES.items() if theirs == settings.get("problem_type")]
        by_size = "number" if len(labels) == 1 else "class"
        return {"labels": labels, "output": named[0] if named else by_size}

    def write_settings(self) -> dict[str, Any]:
        return self.labels.settings() | {"problem_type": _PROBLEM_TYPES[self.config.output or "class"]}

    @functools.cached_property
    def labels(self) -> Labels:
        return Labels(self.config.labels)

    def describe(self) -> str:
        return f"{super().describe()}; {self.labels.describe(self.config.class_weights)}"

    def metrics(self) -> tuple[str, ...]:
        return _METRICS[self.config.output or "class"]

    def show(self, group: SequenceGroup) -> str:
        if self.config.output == "number":
            return super().show(group)
        names = [self.config.labels[index] for index in self._indices(group)]
        return f"{show_tokens(self.tokenizer, group[0].ids)}  ->  {', '.join(names) or 'no label'}"

    def count_labels(self, groups: Sequence[SequenceGroup]) -> str:
        if self.config.output != "number":
            return self.labels.counts([index for group in groups for index in self._indices(group)])
        numbers = np.array([group[0].targets.item() for group in groups])
        return f"numbers from {numbers.min():g} to {numbers.max():g}, with a mean of {numbers.mean():.4g}"

    def _indices(self, group: SequenceGroup) -> list[int]:
        targets = group[0].targets[0]
        return [int(targets[0])] if self.config.output == "class" else np.flatnonzero(targets).tolist()

    def check(self, examples: Sequence[TextExample]) -> None:
        self._truth(examples)

    def targets(self, examples: Sequence[TextExample]) -> np.ndarray:
        return self._truth(examples).astype(np.float32).reshape(len(examples), -1)

    def balanced_config(self, groups: Sequence[SequenceGroup]) -> Any:
        """Classes count alike; with several labels, each one's presence counts as much as its absence."""
        if self.config.class_weights != BALANCED:
            parse_weights(self.config.class_weights, self.labels)
            return self.config
        names = self.config.labels
        counts = np.bincount([index for group in groups for index in self._indices(group)], minlength=len(names))
        is_multi_label = self.config.output == "labels"
        against = np.maximum(len(groups) - counts, 1) if is_multi_label else len(groups) / np.count_nonzero(counts)
        return dataclasses.replace(self.config, class_weights=balanced(names, against, counts))

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        if self.config.class_weights and self.config.output == "class":
            batch = by_class(batch, self.name, parse_weights(self.config.class_weights, self.labels))
        return super().prepare(batch, key)

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        if self.config.output == "number":
            return (logits - targets)[:, 0] ** 2
        if self.config.output == "labels":
            weights = jnp.where(targets > 0, parse_weights(self.config.class_weights, self.labels), 1)
            return (weights * optax.sigmoid_binary_cross_entropy(logits, targets)).mean(axis=-1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets[:, 0].astype(int))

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
            probabilities = {
                names[index]: float(mean[index]) for index in sorted(likeliest, key=lambda n: (-mean[n], n))
            }
        if self.config.output == "labels":
            return {"labels": [names[index] for index in np.flatnonzero(mean > 0.5)], "probabilities": probabilities}
        best = int(mean.argmax())
        return {"label": names[best], "probability": float(mean[best]), "probabilities": probabilities}

    def score(self, examples: Sequence[TextExample], predictions: Sequence[Prediction]) -> dict[str, float]:
        truth, found = self._truth(examples), self._found(predictions)
        if self.config.output != "labels" and len(set(found.tolist())) == 1 < len(set(truth.tolist())):
            answer = predictions[0].get("number", predictions[0].get("label"))
            log.warning(
                f"The model answers `{answer}` to all {len(found):,} examples. If that lasts, try a lower "
                "optimizer.learning_rate, more finetune.epochs or another seed."
            )
        return self._scores(truth, found)

    def resampled_scores(self, examples: Sequence[TextExample], predictions: Sequence[Prediction]) -> Resampled:
        truth, found = self._truth(examples), self._found(predictions)
        return lambda rows: self._scores(truth[rows], found[rows])

    def breakdown(self, examples: Sequence[TextExample], predictions: Sequence[Prediction]) -> Breakdown:
        if self.config.output == "number":
            return Breakdown()
        truth, found, names = self._truth(examples), self._found(predictions), self.config.labels
        if self.config.output == "labels" or len(names) > _MOST_CONFUSED_CLASSES:
            return Breakdown(classes.class_rows(truth, found, names))
        return Breakdown(classes.class_rows(truth, found, names), (names, classes.confusion(truth, found, len(names))))

    def _scores(self, truth: np.ndarray, found: np.ndarray) -> dict[str, float]:
        if self.config.output == "number":
            return classes.number_scores(truth, found)
        if self.config.output == "labels":
            return classes.multi_label_scores(truth, found)
        return classes.class_scores(truth, found, self.config.labels, 1 if len(self.config.labels) == 2 else None)

    def _found(self, predictions: Sequence[Prediction]) -> np.ndarray:
        if self.config.output == "number":
            return np.array([own["number"] for own in predictions])
        if self.config.output == "labels":
            return self._vectors([[self.labels.index(name, "") for name in own["labels"]] for own in predictions])
        return np.array([self.labels.index(own["label"], "") for own in predictions])

    def _truth(self, examples: Sequence[TextExample]) -> np.ndarray:
        if self.config.output == "number":
            return np.array(read_numbers([(example.place, str(example.label)) for example in examples], None))
        chosen = list(map(self._chosen, examples))
        return np.array([index for (index,) in chosen]) if self.config.output == "class" else self._vectors(chosen)

    def _chosen(self, example: TextExample) -> list[int]:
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
