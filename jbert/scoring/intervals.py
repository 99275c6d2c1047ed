"""How far a score can be trusted: over the examples that it was taken on, and over the seeds that trained a model."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 1000

Resampled = Callable[[np.ndarray], Mapping[str, float]]  # from the numbers of some examples to the metrics on those
Intervals = dict[str, tuple[float, float]]


def with_intervals(score: Resampled, count: int, resamples: int) -> dict[str, Intervals]:
    """Return the `intervals` entry of a report, or nothing if there is one example or no resampling."""
    if count < 2 or not resamples:
        return {}
    return {"intervals": bootstrap(score, count, resamples)}


def bootstrap(score: Resampled, count: int, resamples: int, seed: int = 0) -> Intervals:
    """Return each metric's 95% confidence interval, by the percentile bootstrap."""
    draw = np.random.default_rng(seed)
    samples = [score(draw.integers(count, size=count)) for _ in range(resamples)]
    ends = {name: np.nanquantile([sample[name] for sample in samples], [0.025, 0.975]) for name in samples[0]}
    return {name: (float(low), float(high)) for name, (low, high) in ends.items()}


def means_of(columns: Mapping[str, ArrayLike]) -> Resampled:
    """Return a `Resampled` for metrics that are a mean over the examples."""
    arrays = {name: np.asarray(values, np.float64) for name, values in columns.items()}
    return lambda rows: {name: float(values[rows].mean()) for name, values in arrays.items()}


class Difference(NamedTuple):
    """The mean of some paired differences."""

    mean: float
    interval: tuple[float, float]  # at 95%
    p_value: float  # two-sided


def paired_difference(first: Sequence[float], second: Sequence[float]) -> Difference:
    """Return the mean of the second less the first, with Student's paired t-test."""
    from scipy import stats  # takes a second to import

    differences = np.subtract(second, first)
    count, mean = len(differences), float(differences.mean())
    if np.ptp(differences) < 1e-12:
        # There is no t without any spread. What is left is the chance that all pairs agree in their sign.
        return Difference(mean, (mean, mean), 2.0 ** (1 - count) if abs(mean) > 1e-12 else 1.0)
    error = differences.std(ddof=1) / math.sqrt(count)
    margin = float(stats.t.ppf(0.975, count - 1) * error)
    return Difference(mean, (mean - margin, mean + margin), float(2 * stats.t.sf(abs(mean) / error, count - 1)))
