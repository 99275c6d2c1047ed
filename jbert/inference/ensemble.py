"""One fine-tuned model, or the mean of several, on examples from files."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jbert.config import FieldConfig, FinetuneConfig
from jbert.config.values import Precision
from jbert.data.labelled.splits import read_examples
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError
from jbert.inference.chunks import CHUNK
from jbert.inference.placed import PlacedModel
from jbert.loading.sources import load_weights
from jbert.loading.weights import Weights
from jbert.progress import Progress
from jbert.tasks.base.finetune import Prediction, TaskScores
from jbert.tasks.base.predictor import combine

log = logging.getLogger(__name__)


class Ensemble:
    """Models of one task, whose outputs are averaged."""

    def __init__(
        self,
        models: Sequence[str | Weights],
        benchmark: FinetuneConfig | None = None,
        precision: Precision | None = None,
    ) -> None:
        weights = [load_weights(model) if isinstance(model, str) else model for model in models]
        wanted, self._members = (benchmark or weights[0].finetune).task, []
        for each in weights:
            model = PlacedModel(_for_benchmark(each, benchmark) if benchmark else each, precision)
            if not model.predictor or model.predictor.task.name != wanted:
                purpose = f" for the task `{wanted}`" if wanted else ""
                raise UserError(
                    f"{each.name} is not fine-tuned{purpose}. Pass a model that is, "
                    f"or make one with `jbert train --config=finetune/{wanted or 'classify'} --config.init=MODEL`."
                )
            self._members.append((model.predictor, model.params))
        self.task = self._members[0][0].task

    def predict(self, examples: Iterable[Any]) -> Iterator[tuple[Any, Prediction]]:
        for some in _chunks(examples):
            outputs = [predictor(params, some) for predictor, params in self._members]
            yield from zip(some, combine(self.task, some, outputs), strict=True)
        self.task.log_notes()

    def evaluate(self, files: Sequence[SourceFile], fields: FieldConfig) -> tuple[int, TaskScores]:
        examples, predictions = read_examples(self.task.read, files, fields), []
        self.task.check(examples)
        with Progress("Predicting", len(examples)) as progress:
            for _, prediction in self.predict(examples):
                predictions.append(prediction)
                progress.advance(1, f"{len(predictions):,}/{len(examples):,}")
        return len(examples), self.task.score(examples, predictions)


def _for_benchmark(weights: Weights, benchmark: FinetuneConfig) -> Weights:
    finetune = weights.finetune
    if benchmark.no_answer is not None:
        finetune = dataclasses.replace(finetune, no_answer=benchmark.no_answer)
    if benchmark.labels and finetune.labels == tuple(f"LABEL_{number}" for number in range(len(benchmark.labels))):
        log.warning(f"{weights.name} does not name its labels, which are taken to be: {', '.join(benchmark.labels)}.")
        finetune = dataclasses.replace(finetune, labels=benchmark.labels)
    return weights._replace(finetune=finetune)


def _chunks(examples: Iterable[Any]) -> Iterator[list[Any]]:
    """A document's sentences stay together, as they may be each other's context."""
    chunk: list[Any] = []
    for _, group in itertools.groupby(examples, lambda example: getattr(example, "document", object())):
        chunk += group
        if len(chunk) >= CHUNK:
            yield chunk
            chunk = []
    if chunk:
        yield chunk
