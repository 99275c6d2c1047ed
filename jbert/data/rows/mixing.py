"""Interleave the rows of several corpora by weight. A row still depends on its number alone."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jbert.types import Batch

PERIOD = 10_000  # rows, so weights count to four decimal places


class MixedRows:
    """The rows of several sources, as one."""

    def __init__(self, sources: Sequence[Callable[[np.ndarray], Batch]], weights: Sequence[float]) -> None:
        self.sources = sources
        self._quotas = np.maximum(np.round(np.array(weights) / sum(weights) * PERIOD), 1).astype(np.int64)
        # Each source's turns are spread evenly over the period, so that every batch has the mix.
        order = np.argsort(np.concatenate([(np.arange(quota) + 0.5) / quota for quota in self._quotas]), kind="stable")
        self._owners = np.repeat(np.arange(len(sources)), self._quotas)[order]
        self._turns = np.concatenate([np.arange(quota) for quota in self._quotas])[order]

    def __call__(self, rows: np.ndarray) -> Batch:
        if len(self.sources) == 1:
            return self.sources[0](rows)
        period, place = np.divmod(rows, len(self._owners))
        owners = self._owners[place]
        source_rows = period * self._quotas[owners] + self._turns[place]
        parts = [self.sources[owner](source_rows[owners == owner]) for owner in np.unique(owners)]
        order = np.argsort(np.argsort(owners, kind="stable"))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[order], *parts)
