"""Fine-tune one model over learning rates and seeds. `compare` does it for several models, and `sweep` for GLUE."""

import gc
import logging
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jbert.config.loading import read_config_file
from jbert.runs.fit import fit
from jbert.training.records import Line

log = logging.getLogger(__name__)


class SeedRun(NamedTuple):
    """A finished run."""

    path: Path
    learning_rate: float
    metric: str
    scores: Line  # of its best checkpoint, on the held-out data

    @property
    def score(self) -> float:
        return float(self.scores[self.metric])


def best_runs(
    config: str, overrides: Mapping[str, Any], folder: Path, rates: Sequence[float], seeds: int
) -> list[SeedRun]:
    """Return a run for each seed, at the rate whose median is highest. Without rates, at the config's own."""
    tried: Sequence[float | None] = rates or [None]
    by_rate = [[_train(config, overrides, folder, rate, seed) for seed in range(seeds)] for rate in tried]
    return max(by_rate, key=lambda runs: statistics.median(run.score for run in runs))


def _train(config: str, overrides: Mapping[str, Any], folder: Path, rate: float | None, seed: int) -> SeedRun:
    """Train one seed at one rate. A finished run is only checked and read."""
    path = folder / (f"seed-{seed}" if rate is None else f"rate-{rate:g}-seed-{seed}")
    settings = {"seed": seed} | ({} if rate is None else {"optimizer.learning_rate": rate})
    log.info(f"\n{path}")
    run, _, lines, average = fit(read_config_file(config, {"train.keep_checkpoints": 1, **overrides, **settings}), path)
    jax.clear_caches()  # or every run's compiled steps would stay in memory
    gc.collect()
    key = f"eval/{run.dataset.metric}"
    best = max((line for line in lines if line.get(key) is not None), key=lambda line: line[key])
    best = average.metrics if average and average.is_best else best
    scores = {name.removeprefix("eval/"): value for name, value in best.items() if name.startswith("eval/")}
    return SeedRun(path, float(run.config.optimizer.learning_rate or 0), str(run.dataset.metric), scores)
