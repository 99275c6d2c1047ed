"""What a metric of generated text returns, and how far it can be trusted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jbert.errors import UserError
from jbert.scoring.classes import number_scores
from jbert.scoring.intervals import RESAMPLES, bootstrap

Pooling = tuple[np.ndarray, Callable[[np.ndarray], Sequence[float]]]  # each segment's counts; from their sum to scores


class Scores(Mapping[str, float]):
    """The corpus's scores by name. `segments` has each segment's, and `settings` says what produced them."""

    def __init__(
        self, settings: dict[str, Any], names: Sequence[str], segments: ArrayLike, pooling: Pooling | None = None
    ) -> None:
        """`segments` is [segments, names]. Without a `pooling`, the corpus's scores are their means."""
        table = np.asarray(segments, np.float64)
        self.settings, self.segments = settings, dict(zip(names, table.T, strict=True))
        self._counts, self._pool = pooling or (np.column_stack([table, np.ones(len(table))]), _means)
        self._figures = self._named(self._pool(self._counts.sum(0)))

    def __getitem__(self, name: str) -> float:
        return self._figures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._figures)

    def __len__(self) -> int:
        return len(self._figures)

    def __repr__(self) -> str:
        scores = ", ".join(f"{name} {value:.4f}" for name, value in self.items())
        return f"<Scores of {len(self._counts):,} segment(s): {scores}; {self.settings}>"

    def intervals(self, resamples: int = RESAMPLES, seed: int = 0) -> dict[str, tuple[float, float]]:
        """Return each score's 95% confidence interval, by the percentile bootstrap over segments."""
        count = len(self._counts)

        def score(rows: np.ndarray) -> dict[str, float]:
            return self._named(self._pool(np.bincount(rows, minlength=count) @ self._counts))

        return bootstrap(score, count, _checked_resamples(resamples), seed)

    def p_values(self, other: "Scores", resamples: int = RESAMPLES, seed: int = 0) -> dict[str, float]:
        """Return how often the systems differ this much, either way, when each segment is swapped at random."""
        if self.settings != other.settings or self._counts.shape != other._counts.shape:
            raise UserError(f"{self} and {other} cannot be paired. Score the same segments with the same settings.")
        draw, change = np.random.default_rng(seed), other._counts - self._counts
        totals, other_totals = self._counts.sum(0), other._counts.sum(0)

        def gap(swapped: np.ndarray) -> np.ndarray:
            moved = swapped @ change
            return np.abs(np.subtract(self._pool(totals + moved), self._pool(other_totals - moved)))

        observed = gap(np.zeros(len(change))) * (1 - 1e-9) - 1e-12  # a tie must survive rounding
        swaps = (draw.integers(2, size=len(change)) for _ in range(_checked_resamples(resamples)))
        as_large = np.sum([gap(swapped) >= observed for swapped in swaps], axis=0)
        return self._named((as_large + 1) / (resamples + 1))

    def correlations(self, ratings: Sequence[float | None]) -> dict[str, dict[str, float]]:
        """Return each score's Pearson, Spearman and Kendall (tau-b) with human ratings. None or NaN is unrated."""
        from scipy.stats import kendalltau

        rated, human = checked_ratings(ratings, len(self._counts))
        return {
            name: number_scores(human, values[rated])
            | {"kendall": float(kendalltau(human, values[rated]).statistic) if np.ptp(values[rated]) else 0.0}
            for name, values in self.segments.items()
        }

    def _named(self, values: Any) -> dict[str, float]:
        return dict(zip(self.segments, map(float, values), strict=True))


def checked_ratings(ratings: Sequence[float | None], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the segments that are rated, and their ratings."""
    try:
        human = np.array(ratings, np.float64)
    except (TypeError, ValueError):
        raise UserError("The ratings are not all numbers. Give a number, or None, for each segment.") from None
    if human.shape != (count,):
        raise UserError(f"There are {count:,} segments and {human.size:,} ratings. Give one rating for each segment.")
    rated = np.isfinite(human)
    if len(set(human[rated])) < 2:
        raise UserError("The ratings do not vary, so nothing can correlate with them. Rate more segments.")
    return rated, human[rated]


def _means(sums: np.ndarray) -> Sequence[float]:
    return list(sums[:-1] / sums[-1])


def _checked_resamples(resamples: int) -> int:
    if resamples < 1:
        raise UserError(f"resamples cannot be {resamples}. Pass a number such as {RESAMPLES}.")
    return resamples
