"""A run is a list of stages. Each has one batch shape, and so one compiled step."""

from typing import NamedTuple

import numpy as np

from jbert.config import Config, TrainConfig
from jbert.errors import UserError


class Stage(NamedTuple):
    """A stretch of steps with one batch shape."""

    start: int  # the number of steps before it
    stop: int
    seq_len: int
    batch_size: int
    learning_rate: float | None = None  # if it is set, the rate warms up to it anew; otherwise the schedule goes on
    warmup_fraction: float = 0

    @property
    def steps(self) -> int:
        return self.stop - self.start

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_size * self.seq_len

    def rows(self, step: int) -> np.ndarray:
        """Return the numbers of the rows that make up the global batch once `step` steps are done."""
        return (step - self.start) * self.batch_size + np.arange(self.batch_size)


def plan_stages(config: Config) -> list[Stage]:
    """Return the stage of short rows, and after it that of long rows if `train.long_fraction` asks for one."""
    train, optimizer, steps = config.train, config.optimizer, config.train.last_step
    # However short a trial run is, it gets a step of each kind.
    switch = steps - min(max(round(steps * train.long_fraction), 1), steps - 1) if train.long_fraction else steps
    short = Stage(0, switch, train.seq_len, train.batch_size, optimizer.learning_rate, optimizer.warmup_fraction)
    long_shape = train.long_seq_len, train.long_batch_size or train.batch_size
    long = Stage(switch, steps, *long_shape, optimizer.long_learning_rate, optimizer.long_warmup_fraction)
    return [short, long] if long.steps else [short]


def check_batch_sizes(config: TrainConfig, row_shards: int) -> None:
    unit = row_shards * (config.micro_batches or 1)
    passes = f" in {config.micro_batches} micro-batch(es)" if config.micro_batches else ""
    for key, size in {"batch_size": config.batch_size, "long_batch_size": config.long_batch_size}.items():
        if size and size % unit:
            raise UserError(
                f"train.{key}={size} does not divide over {row_shards} device(s){passes}. "
                f"Set train.{key}={max(round(size / unit), 1) * unit} or another multiple of {unit}."
            )
