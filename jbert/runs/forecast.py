"""Where a run is heading."""

import math
from collections.abc import Sequence

import numpy as np

from jbert.training.records import Line

_EARLIEST_SHARE, _FEWEST_LINES = 0.2, 4


def final_loss(lines: Sequence[Line], last_step: int) -> float | None:
    """Extrapolate the later half of the training losses by a power law, or return None if it is too early."""
    step = lines[-1]["step"]
    points = [
        (line["step"], line["loss"])
        for line in lines
        if 2 * line["step"] > step and 0 < (line.get("loss") or 0) < math.inf
    ]
    if not _EARLIEST_SHARE * last_step <= step < last_step or len(points) < _FEWEST_LINES:
        return None
    steps, losses = np.log(points).T
    slope, intercept = np.polyfit(steps, losses, 1)
    # A loss that rises is noise or a divergence, and follows no law.
    return math.exp(intercept + slope * math.log(last_step) if slope < 0 else losses.mean())
