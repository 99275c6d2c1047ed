"""Choose a run's model: stop when the held-out metric has stopped rising, and average the last checkpoints."""

import functools
import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from jbert.storage.files import read_versioned, write_json
from jbert.training.records import Line
from jbert.types import Params

_FILE, _FORMAT = "average.json", 1


class Average(NamedTuple):
    """What a finished run records. The mean itself is taken again when the model is loaded."""

    steps: list[int]
    metrics: Line
    is_best: bool  # if so, it is the model that the work directory stands for

    def write(self, workdir: Path) -> None:
        write_json(workdir / _FILE, {"format": _FORMAT, **self._asdict()})


def read_average(workdir: Path, last_step: int) -> Average | None:
    """Return the run's recorded average, or None if it has none or has since been made longer."""
    if not (workdir / _FILE).is_file():
        return None
    record = read_versioned(workdir / _FILE, _FORMAT, {"steps": list[int], "metrics": dict, "is_best": bool})
    return Average(*(record[name] for name in Average._fields)) if record["steps"][-1:] == [last_step] else None


def mean_of(steps: Sequence[int], restore: Callable[[int], Params]) -> Params:
    """Return the mean of these steps' parameters, with one checkpoint in memory at a time."""
    total = functools.reduce(functools.partial(jax.tree.map, operator.add), map(restore, steps))
    return dict(jax.tree.map(lambda values: values / len(steps), total))


def held_out_loss(line: Line, weights: Mapping[str, float], left_out: Collection[str | None]) -> float:
    """Return the line's held-out losses as one, weighted as in training. One that is not a number is the worst."""
    terms = {match[1]: value for name, value in line.items() if (match := re.fullmatch(r"eval/(\w+)_loss", name))}
    losses = {term: math.nan if value is None else value for term, value in terms.items() if term not in left_out}
    total = sum(weights.get(term, 1) * loss for term, loss in losses.items())
    return math.inf if math.isnan(total) else float(total)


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
