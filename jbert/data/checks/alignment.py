"""Find where the two sides of parallel text slip against each other, by the lengths of their lines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

WINDOW = 64  # pairs that are judged together
HISTORY = 1024  # pairs that are remembered, which bounds the slip that can be found

# The lengths of translations correlate at about 0.9, and those of unrelated lines at 0, give or take 0.13.
_UNRELATED, _RELATED, _RIVAL = 0.3, 0.7, 0.6


class Slip(NamedTuple):
    """A place from which each source belongs to another line's target."""

    start: int  # roughly the first wrong pair, as an index into the lengths
    shift: int  # how many lines later a source's target stands; negative if earlier


def find_slip(lengths: Sequence[tuple[int, int]]) -> Slip | None:
    """Return the slip, if the last `WINDOW` pairs' lengths are unrelated, and related under exactly one shift."""
    if len(lengths) <= WINDOW:
        return None
    recent = _standard(np.log1p(np.array(lengths[-WINDOW:]).T))
    if recent[0] @ recent[1] > _UNRELATED:
        return None
    # These are ranks, so that a few very long or empty lines cannot make a correlation.
    sources, targets = np.array([np.searchsorted(np.sort(side), side) for side in np.array(lengths).T]) / len(lengths)
    windows = [_standard(np.lib.stride_tricks.sliding_window_view(side, WINDOW)) for side in (sources, targets)]
    correlations = np.concatenate([windows[1] @ windows[0][-1], (windows[0] @ windows[1][-1])[-2::-1]])
    shift = int(correlations.argmax()) - (len(lengths) - WINDOW)
    if not shift or correlations.max() < _RELATED or (correlations > _RIVAL).sum() > 1:
        return None
    ahead, behind = (targets, sources) if shift > 0 else (sources, targets)
    lag = abs(shift)
    gains = np.abs(behind[:-lag] - ahead[:-lag]) - np.abs(behind[:-lag] - ahead[lag:])
    return Slip(int(np.cumsum([0, *gains]).argmin()), shift)


def _standard(rows: np.ndarray) -> np.ndarray:
    """Centre and scale each row, so that the product of two is their correlation."""
    centred = rows - rows.mean(axis=1, keepdims=True)
    return np.asarray(centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-6))
