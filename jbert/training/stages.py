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


class Plan(NamedTuple):
    """The stages of a whole run of some length, and the stretch of steps that follow them."""

    start: int
    stop: int
    stages: list[Stage]


def plan_stages(config: Config) -> list[Stage]:
    """Return the run's stages. If it was made longer, each of its plans holds for the steps that were taken by it."""
    stages: list[Stage] = []
    for start, stop, planned in plans_of(config):
        parts = [stage._replace(start=max(stage.start, start), stop=min(stage.stop, stop)) for stage in planned]
        for stage in (part for part in parts if part.steps > 0):
            if start == stage.start > 0 and stages[-1][2:] == stage[2:]:  # the same stage goes on, and so do its rows
                stages[-1] = stages[-1]._replace(stop=stage.stop)
            else:
                stages.append(stage)
    return stages


def plans_of(config: Config) -> list[Plan]:
    """Return the plan that the run began with, and one more for each time that it was made longer."""
    train = config.train
    extensions = [(step, steps) for step, steps in train.extensions if step < train.last_step]
    stops = [*extensions, (train.last_step, train.last_step)]
    starts = [0, *(step for step, _ in extensions)]
    return [Plan(start, stop, _stages(config, steps)) for start, (stop, steps) in zip(starts, stops, strict=True)]


def _stages(config: Config, steps: int) -> list[Stage]:
    """Return the stage of short rows, and after it that of long rows if `train.long_fraction` asks for one."""
    train, optimizer = config.train, config.optimizer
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
