"""A text or a pair of texts to a class, several labels or a number."""

import dataclasses
import functools
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from jbert.config import TuningConfig
from jbert.config.values import Output
from jbert.data.labelled import TextExample, read_texts
from jbert.data.rows.sequences import SequenceGroup, TokenSequence
from jbert.errors import UserError
from jbert.models.heads import Head
from jbert.scoring import classes
from jbert.tasks.base.finetune import FinetuneTask, Prediction, Query, TaskScores, wrong_input
from jbert.tasks.base.labels import Labels, is_number, labels_seen, read_label_names, softmax
from jbert.types import Batch

log = logging.getLogger(__name__)

_METRICS = {"class": ("accuracy", "f1", "matthews"), "labels": ("f1", "accuracy"), "number": ("pearson", "spearman")}
_PROBLEM_TYPES = {
    "class": "single_label_classification",
    "labels": "multi_label_classification",
    "number": "regression",
}
_MOST_NUMBERED_CLASSES = 20  # more distinct whole numbers than this could as well be a quantity


@dataclasses.dataclass(frozen=True)
class ClassifyConfig(TuningConfig):
    """The keys of `finetune` that classification reads."""

    labels: tuple[str, ...] = ()
    output: Output | None = None


class Classify(FinetuneTask[TextExample]):
    """Classification, multi-label classification or regression, as `output` says."""

    name = "classify"
    config_type = ClassifyConfig
    pipeline = "text-classification"
    read = staticmethod(read_texts)

    @staticmethod
    def example(given: Any, place: str) -> TextExample:
        match given:
            case (str(text), str(pair)) | {"text": str(text), "pair": str(pair)}:
                return TextExample(place, None, text, pair, None)
            case str(text) | {"text": str(text)}:
                return TextExample(place, None, text, None, None)
        raise wrong_input(given, place, "a text, or a tuple of two")

    @staticmethod
    def complete_config(config: ClassifyConfig, examples: Sequence[TextExample]) -> ClassifyConfig:
        config = dataclasses.replace(config, output=config.output or _kind_of_output(config, examples))
        if config.output == "number":
            return dataclasses.replace(config, labels=config.labels[:1] or ("number",))
        seen = [label for example in examples for label in _labels_of(example, config)]
        return dataclasses.replace(config, labels=config.labels or labels_seen(seen))

    @classmethod
    def head(cls, config: ClassifyConfig) -> Head:
        return Head(cls.name, len(config.labels), pooled=True, dropout=True, global_tokens="first_token")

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
        return f"{super().describe()}; {self.labels.describe()}"

    def metrics(self) -> tuple[str, ...]:
        return _METRICS[self.config.output or "class"]

    def check(self, examples: Sequence[TextExample]) -> None:
        self._truth(examples)

    def training_sequences(self, examples: Sequence[TextExample]) -> list[SequenceGroup]:
        targets = self._truth(examples).astype(np.float32).reshape(len(examples), 1, -1)
        return [[tokens._replace(targets=own)] for tokens, own in zip(self._tokens(examples), targets, strict=True)]

    def losses(self, logits: jax.Array, targets: jax.Array, batch: Batch) -> jax.Array:
        if self.config.output == "number":
            return (logits - targets)[..., 0] ** 2
        if self.config.output == "labels":
            return optax.sigmoid_binary_cross_entropy(logits, targets).mean(axis=-1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets[..., 0].astype(int))

    def queries(self, examples: Sequence[TextExample]) -> list[Query]:
        def to_probabilities(logits: list[np.ndarray]) -> Any:
            values = logits[0][0]
            if self.config.output == "number":
                return {"": values[0]}
            return self.labels.by_name(softmax(values) if self.config.output == "class" else _sigmoid(values))

        return [([tokens], to_probabilities) for tokens in self._tokens(examples)]

    def predict(self, example: TextExample, outputs: Sequence[Any]) -> Prediction:
        if self.config.output == "number" and all("" in output for output in outputs):
            return {"number": float(np.mean([output[""] for output in outputs]))}
        probabilities = dict(zip(self.config.labels, self.labels.mean(outputs).tolist(), strict=True))
        if self.config.output == "labels":
            return {
                "labels": [name for name in probabilities if probabilities[name] > 0.5],
                "probabilities": probabilities,
            }
        label = max(probabilities, key=probabilities.__getitem__)
        return {"label": label, "probability": probabilities[label], "probabilities": probabilities}

    def score(self, examples: Sequence[TextExample], predictions: Sequence[Prediction]) -> TaskScores:
        truth, names = self._truth(examples), self.config.labels
        if self.config.output == "labels":
            found = np.array([[name in prediction["labels"] for name in names] for prediction in predictions])
            return TaskScores(classes.multi_label_scores(truth, found), classes.class_rows(truth, found, names))
        answers: list[Any] = [prediction.get("number", prediction.get("label")) for prediction in predictions]
        if len(set(answers)) == 1 < len(set(truth.tolist())):
            log.warning(
                f"The model answers `{answers[0]}` to all {len(answers):,} examples. If that lasts, try a lower "
                "optimizer.learning_rate, more finetune.epochs or another seed."
            )
        if self.config.output == "number":
            return TaskScores(classes.number_scores(truth, np.array(answers)))
        found = np.array([self.labels.index(answer, "") for answer in answers])
        metrics = classes.class_scores(truth, found, names, positive=1 if len(names) == 2 else None)
        return TaskScores(
            metrics, classes.class_rows(truth, found, names), (names, classes.confusion(truth, found, len(names)))
        )

    def _tokens(self, examples: Sequence[TextExample]) -> list[TokenSequence]:
        firsts = self.tokenizer.ids_of([example.text for example in examples])
        seconds = iter(self.tokenizer.ids_of([example.pair for example in examples if example.pair is not None]))
        return [
            self.joined(first, None if example.pair is None else next(seconds))
            for example, first in zip(examples, firsts, strict=True)
        ]

    def _truth(self, examples: Sequence[TextExample]) -> np.ndarray:
        if self.config.output == "number":
            return np.array([_number(example) for example in examples])
        chosen = [[self.labels.index(name, each.place) for name in _labels_of(each, self.config)] for each in examples]
        if self.config.output == "class":
            return np.array([index for (index,) in chosen])
        return np.array([np.isin(np.arange(len(self.config.labels)), indices) for indices in chosen])


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits.astype(np.float64) / 2)


def _kind_of_output(config: ClassifyConfig, examples: Sequence[TextExample]) -> Any:
    labels = {example.label for example in examples}
    if any(isinstance(label, tuple) for label in labels):
        return "labels"
    if config.labels or not all(is_number(str(label)) for label in labels):
        return "class"
    if not all(float(str(label)).is_integer() for label in labels):
        return "number"
    if len(labels) > _MOST_NUMBERED_CLASSES:
        raise UserError(
            f"The labels are {len(labels):,} different whole numbers, which could be classes or a quantity. "
            "Pass --config.finetune.output=class or --config.finetune.output=number."
        )
    return "class"


def _labels_of(example: TextExample, config: ClassifyConfig) -> Sequence[str]:
    if isinstance(example.label, str):
        return re.findall(r"[^,;|\s][^,;|]*(?<!\s)", example.label) if config.output == "labels" else [example.label]
    if config.output != "labels" and len(example.label or ()) != 1:
        raise UserError(
            f"{example.place}: the model gives one class, and here are {len(example.label or ())}. Keep one."
        )
    return example.label or ()


def _number(example: TextExample) -> float:
    if not is_number(str(example.label)):
        raise UserError(f"{example.place}: `{example.label}` is not a number. Write it as in 3.5, or drop the row.")
    return float(str(example.label))
