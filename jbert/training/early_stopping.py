"""End a run whose held-out metric has stopped rising."""

import math
from collections.abc import Iterable

from jbert.training.records import Line


class EarlyStopping:
    """It counts the evaluations since the best one. As for the best checkpoint, a tie goes to the earlier."""

    def __init__(self, metric: str | None, patience: int | None, earlier_lines: Iterable[Line]) -> None:
        self._key, self._patience = f"eval/{metric}", patience or math.inf
        self._best, self._since_best = -math.inf, 0
        for line in earlier_lines:
            self.add(line)

    def add(self, line: Line) -> None:
        if self._key not in line:
            return
        if (score := line[self._key]) is not None and score > self._best:
            self._best, self._since_best = score, 0
        else:
            self._since_best += 1

    @property
    def is_due(self) -> bool:
        return self._since_best >= self._patience
