"""The mean of a run's last checkpoints, which is often a better model than any of them."""

import functools
import operator
from collections.abc import Callable, Sequence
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
