"""The stretches of a run that each have one batch shape, and so one compiled step."""

from typing import NamedTuple

import numpy as np

from jbert.config import TrainConfig
from jbert.errors import UserError


class Phase(NamedTuple):
    """A stretch of steps with one batch shape."""

    start: int  # steps done before it
    stop: int
    seq_len: int
    batch_size: int

    @property
    def steps(self) -> int:
        return self.stop - self.start

    def rows(self, step: int) -> np.ndarray:
        """The numbers of the rows that make up the global batch once `step` steps are done."""
        return (step - self.start) * self.batch_size + np.arange(self.batch_size)


def plan_phases(config: TrainConfig) -> list[Phase]:
    # However short a trial run is, it gets a step of each kind.
    long_steps = min(max(round(config.last_step * config.long_fraction), 1), config.last_step - 1)
    if not config.long_fraction or not long_steps:
        return [Phase(0, config.last_step, config.seq_len, config.batch_size)]
    switch = config.last_step - long_steps
    return [
        Phase(0, switch, config.seq_len, config.batch_size),
        Phase(switch, config.last_step, config.long_seq_len, config.long_batch_size or config.batch_size),
    ]


def check_batch_sizes(config: TrainConfig, row_shards: int) -> None:
    unit = row_shards * (config.micro_batches or 1)
    passes = f" in {config.micro_batches} micro-batch(es)" if config.micro_batches else ""
    for key, size in {"batch_size": config.batch_size, "long_batch_size": config.long_batch_size}.items():
        if size and size % unit:
            raise UserError(
                f"train.{key}={size} does not divide over {row_shards} device(s){passes}. "
                f"Set train.{key}={max(round(size / unit), 1) * unit} or another multiple of {unit}."
            )
