"""Read what `jbert benchmark` measured, for `plan` to take its rates from."""

import math
from pathlib import Path
from typing import NamedTuple

from jbert.config import Architecture
from jbert.distributed.hardware import Chip, chip_of
from jbert.errors import UserError
from jbert.storage.files import read_json


class Measurement(NamedTuple):
    """One config's timed step."""

    config: str
    hidden: int
    seq_len: int
    mfu: float
    modelled_mfu: float | None


def read_measurements(path: Path, chip: Chip) -> list[Measurement]:
    """Return the steps in a benchmark's report, or in its folder, which must have been timed on this kind of chip."""
    path = path / "benchmark.json" if path.is_dir() else path
    if not path.exists():
        raise UserError(f"There is no {path}. Pass the benchmark.json that `jbert benchmark` wrote.")
    report = read_json(path)
    try:
        kind = report["hardware"]["device_kind"]
        is_same_chip = chip_of(kind) == chip
        steps = [Measurement(*(entry[name] for name in Measurement._fields)) for entry in report["steps"]]
        steps = [step for step in steps if step.mfu is not None]
        if not all(0 < share <= 1 for step in steps for share in (step.mfu, step.modelled_mfu or 1)):
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} is damaged, or is not a report of `jbert benchmark`. Run that again.") from None
    if not is_same_chip:
        raise UserError(
            f"{path} was measured on {kind}, which says nothing of this --topology. "
            "Run `jbert benchmark` on such a chip, or leave out --benchmark."
        )
    if not steps:
        raise UserError(f"{path} holds no timed step. Run `jbert benchmark` with more --minutes.")
    return steps


def nearest(measurements: list[Measurement], model: Architecture, seq_len: int) -> Measurement:
    """Return the measurement with the nearest length, and among those the nearest width and the same kind of layer."""

    def distance(step: Measurement) -> tuple[float, float, bool]:
        other_layer = (step.config == "fast") != model.norm_first
        return abs(math.log(step.seq_len / seq_len)), abs(math.log(step.hidden / model.hidden)), other_layer

    return min(measurements, key=distance)
