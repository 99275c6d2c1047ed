"""Run a fine-tuned model on examples, and turn the outputs of one model or several into predictions."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jax.sharding import Mesh

from jbert.models.batching import BatchRunner
from jbert.tasks.base.finetune import FinetuneTask, Prediction
from jbert.types import Params


class Predictor:
    """Runs a fine-tuned model, and turns its logits into one output for each example."""

    def __init__(self, task: FinetuneTask[Any], mesh: Mesh) -> None:
        self.task = task
        self._run = BatchRunner(task.forward, task.name, mesh, task.seq_len, task.network.architecture.row_multiple)

    def __call__(self, params: Params, examples: Sequence[Any]) -> Iterator[Any]:
        """Yield the outputs lazily, since with many labels all of them together would fill the memory."""
        queries = self.task.queries(examples)
        distinct = {id(tokens): tokens for sequences, _ in queries for tokens in sequences}
        keys = list(distinct)
        # A view would keep its whole batch in memory.
        logits = {keys[number]: values.copy() for number, values in self._run(params, list(distinct.values()))}
        return (to_output([logits[id(tokens)] for tokens in sequences]) for sequences, to_output in queries)

    def predict(self, params: Params, examples: Sequence[Any]) -> list[Prediction]:
        return list(combine(self.task, examples, [self(params, examples)]))


def combine(task: FinetuneTask[Any], examples: Sequence[Any], outputs: Sequence[Iterable[Any]]) -> Iterator[Prediction]:
    """Average the models' outputs, of which `outputs` has a series for each model, into predictions."""
    return (task.predict(example, task.mean(by_model)) for example, *by_model in zip(examples, *outputs, strict=True))
