"""One fine-tuned model, or the mean of several, on examples from files."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jbert.api.model import CHUNK, Model
from jbert.api.predictor import decide
from jbert.api.splits import read_examples
from jbert.api.weights import Weights, load_weights
from jbert.config import FieldConfig, FinetuneConfig
from jbert.config.sections import Precision
from jbert.data.source_file import SourceFile
from jbert.errors import UserError
from jbert.progress import Progress
from jbert.tasks.finetune import Prediction, Scores

log = logging.getLogger(__name__)


class Ensemble:
    def __init__(
        self,
        models: Sequence[str | Weights],
        benchmark: FinetuneConfig | None = None,
        precision: Precision | None = None,
    ) -> None:
        weights = [load_weights(model) if isinstance(model, str) else model for model in models]
        wanted = (benchmark or weights[0].finetune).task
        for each in weights:
            if not each.finetune.task or each.finetune.task != wanted:
                raise UserError(
                    f"{each.name} is not fine-tuned{f' for the task `{wanted}`' * bool(wanted)}. Pass a model that is, "
                    f"or make one with `jbert train --config=finetune/{wanted or 'classify'} --config.init=MODEL`."
                )
        self._models = [Model(_for_benchmark(each, benchmark) if benchmark else each, precision) for each in weights]
        self.task = self._models[0]._predictor.task

    def predict(self, examples: Iterable[Any]) -> Iterator[tuple[Any, Prediction]]:
        for some in _chunks(examples):
            beliefs = [model._predictor(model.params, some) for model in self._models]
            yield from zip(some, decide(self.task, some, beliefs), strict=True)
        self.task.tell_notes()

    def evaluate(self, files: Sequence[SourceFile], fields: FieldConfig) -> tuple[int, Scores]:
        examples, predictions = read_examples(type(self.task), files, fields), []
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
