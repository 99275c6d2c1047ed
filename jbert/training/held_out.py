"""The evaluator that every task's held-out data goes through, and the metrics' names."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jbert.distributed.mesh import place
from jbert.training.step import Trainer
from jbert.types import Batch, Objective, Params, Stat, Stats, add_stats, means

# The run's seed plays no part, so that runs can be compared on the same text with the same masks.
ROWS_SEED, _MASK_SEED = (-1,), 0
MAX_ROWS = 16_384

Metrics = Mapping[str, float]


class HeldOutSet(NamedTuple):
    """One corpus, file or direction that is held out. It has a loss on its rows, scores of its own, or both."""

    weight: float  # in the overall metrics
    rows: Callable[[], Batch] | None = None
    baseline: Callable[[Batch], Stats] = lambda batch: {}  # what a model that knows nothing gets on a batch
    score: Callable[[Params], Metrics] = lambda params: {}


class HeldOut:
    """Evaluates parameters on named sets, and returns the metrics under `eval/`."""

    def __init__(self, sets: Mapping[str, HeldOutSet], batch_size: int = 0) -> None:
        self._sets, self._batch_size = sets, batch_size
        self.batches = functools.cache(self._prepare_batches)

    def __call__(self, trainer: Trainer, params: Params) -> dict[str, float]:
        metrics = {}
        for name, batches in self.batches(trainer).items():
            held_out = self._sets[name]
            stats = functools.reduce(add_stats, map(held_out.baseline, batches), summed_stats(trainer, params, batches))
            metrics[name] = {**held_out.score(params), **means(stats)}
        weights = {name: held_out.weight for name, held_out in self._sets.items()}
        return {f"eval/{key}": value for key, value in combine_sets(metrics, weights).items()}

    def _prepare_batches(self, trainer: Trainer) -> dict[str, list[Batch]]:
        size = self._batch_size // trainer.micro_batches
        return {
            name: list(fixed_batches(trainer.task, held_out.rows(), size)) if held_out.rows else []
            for name, held_out in self._sets.items()
        }


def combine_sets(metrics: Mapping[str, Metrics], weights: Mapping[str, float]) -> dict[str, float]:
    """Return each metric's weighted mean over the sets. With several sets, add each one's as `SET/METRIC`."""
    sums: Stats = {}
    for name, weight in weights.items():
        if weight:
            sums = add_stats(sums, {key: Stat(weight * float(value), weight) for key, value in metrics[name].items()})
    by_set = {f"{name}/{key}": float(value) for name in metrics for key, value in metrics[name].items()}
    return means(sums) | (by_set if len(metrics) > 1 else {})


def fixed_batches(task: Objective, rows: Batch, batch_size: int) -> Iterator[Batch]:
    """Mask the rows, in the same way at every call, and cut them into batches."""
    # Rows of zeros are padding with no targets, which fills the last batch without touching any metric.
    padded = jax.tree.map(lambda array: np.pad(array, ((0, -rows.size % batch_size), (0, 0))), rows)
    padded = jax.device_get(jax.jit(task.prepare)(padded, jax.random.key(_MASK_SEED)))
    return (padded.take(slice(start, start + batch_size)) for start in range(0, rows.size, batch_size))


def summed_stats(trainer: Trainer, params: Params, batches: Iterable[Batch]) -> Stats:
    placed = (place(trainer.mesh, batch.take, np.arange(batch.size)) for batch in batches)
    # One at a time: programs that do not depend on each other may start their collectives in any order.
    return functools.reduce(add_stats, (jax.device_get(trainer.evaluate(params, batch)) for batch in placed), {})
