"""The one training loop."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jbert.config import TrainConfig
from jbert.errors import DivergedError, StoppedError
from jbert.training.checkpoints import Checkpoints
from jbert.training.feed import prefetched
from jbert.training.memory import check_fits
from jbert.training.phases import Phase
from jbert.training.records import Line
from jbert.training.signals import stop_requests
from jbert.training.step import Trainer
from jbert.types import Batch, Params, Stats, TrainState, add_stats, means

log = logging.getLogger(__name__)


class Stage(NamedTuple):
    """A phase with its data."""

    phase: Phase
    rows: Callable[[np.ndarray], Batch]
    evaluate: Callable[[Params], dict[str, float]]


class Report(NamedTuple):
    """What the loop yields after each step. `line` is there when the step is one to log."""

    step: int
    state: TrainState
    tokens_per_second: float
    line: Line | None


def compile_steps(trainer: Trainer, stages: Sequence[Stage]) -> dict[Phase, jax.stages.Compiled]:
    """Compile every phase now, so that one that cannot run is found today and not next month."""
    by_shape: dict[tuple[int, int], jax.stages.Compiled] = {}
    for phase, rows, _ in stages:
        if (shape := (phase.batch_size, phase.seq_len)) not in by_shape:
            log.info(f"Compiling the step for batches of {phase.batch_size:,} x {phase.seq_len}.")
            by_shape[shape] = trainer.step.lower(trainer.state_shapes, rows(phase.rows(phase.start))).compile()
            check_fits(by_shape[shape], f"A step of {phase.batch_size:,} x {phase.seq_len}")
    return {phase: by_shape[phase.batch_size, phase.seq_len] for phase, _, _ in stages}


@dataclasses.dataclass
class _Window:
    """What has happened since the last logged line."""

    stats: Stats = dataclasses.field(default_factory=dict)
    tokens: int = 0
    seconds: float = 0.0
    seconds_waiting: float = 0.0
    learning_rate: float = 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0

    def line(self, step: int, state: TrainState) -> Line:
        speed = {"tokens_per_second": self.tokens_per_second, "input_wait": self.seconds_waiting / self.seconds}
        figures = {"loss": float("nan"), **means(self.stats), "learning_rate": self.learning_rate}
        return {"step": step, **figures, **speed, "skipped_updates": int(state.skipped)}


class Loop:
    def __init__(self, trainer: Trainer, config: TrainConfig, checkpoints: Checkpoints) -> None:
        self._trainer, self._config, self._checkpoints = trainer, config, checkpoints
        self._window = _Window()
        self._unread: list[tuple[Stats, int]] = []  # with the real tokens of each step
        self._skipped_in_a_row = 0

    def run(
        self, state: TrainState, stages: Sequence[Stage], compiled: dict[Phase, jax.stages.Compiled]
    ) -> Iterator[Report]:
        """Train to the end. A report's state is valid until the next report is asked for."""
        config, step = self._config, int(state.step)
        self._skipped_in_a_row = int(state.skipped_in_a_row)
        if step == 0:
            yield Report(0, state, 0.0, {"step": 0, **stages[0].evaluate(state.params)})
        with stop_requests() as stop_requested:
            for stage in stages:
                with contextlib.closing(self._batches(stage, step)) as batches:
                    while step < stage.phase.stop:
                        step += 1
                        ends_phase, stops = step == stage.phase.stop, stop_requested.is_set()
                        evaluates = ends_phase or step % config.eval_every == 0
                        logs = evaluates or step % config.log_every == 0
                        saves = ends_phase or stops or step % config.save_every == 0
                        state = self._take_step(compiled[stage.phase], state, batches, wait=logs or saves)
                        self._check_divergence(step)

                        speed, line = self._window.tokens_per_second, None
                        if logs:
                            line, self._window = self._window.line(step, state), _Window()
                            line |= stage.evaluate(state.params) if evaluates else {}
                        yield Report(step, state, speed, line)
                        # A checkpoint from inside a streak of bad steps must not push out the good ones.
                        if saves and (not self._skipped_in_a_row or stops or step == config.steps):
                            self._checkpoints.save(step, state)
                        if stops and step < config.steps:
                            raise StoppedError(f"Stopped and saved at step {step:,}. The same command resumes.")

    def _batches(self, stage: Stage, first_step: int) -> Generator[tuple[Batch, int], None, None]:
        def make(step: int) -> tuple[Batch, int]:
            batch = stage.rows(stage.phase.rows(step))
            return self._trainer.place(batch), int(np.count_nonzero(batch.segment_ids))

        return prefetched(make, range(first_step, stage.phase.stop))

    def _take_step(
        self, step: jax.stages.Compiled, state: TrainState, batches: Iterator[tuple[Batch, int]], wait: bool
    ) -> TrainState:
        started = time.perf_counter()
        batch, tokens = next(batches)
        self._window.seconds_waiting += time.perf_counter() - started
        state, stats = step(state, batch)
        self._unread.append((stats, tokens))
        # Reading the previous step's figures, and not this one's, keeps the device busy.
        while len(self._unread) > (0 if wait else 1):
            stats, tokens = jax.device_get(self._unread.pop(0))
            self._skipped_in_a_row = 0 if stats["loss"].weight else self._skipped_in_a_row + 1
            self._window.learning_rate = float(stats.pop("learning_rate").total)
            self._window.stats = add_stats(self._window.stats, stats)
            self._window.tokens += tokens
        self._window.seconds += time.perf_counter() - started
        return state

    def _check_divergence(self, step: int) -> None:
        if self._skipped_in_a_row >= self._config.max_skipped_in_a_row:
            saved = self._checkpoints.steps()
            kept = f"The checkpoint of step {saved[-1]:,} is intact." if saved else "No checkpoint was saved yet."
            raise DivergedError(
                f"By step {step:,}, {self._skipped_in_a_row} gradients in a row were not finite. {kept} Start again "
                "with a lower optimizer.learning_rate or a longer optimizer.warmup_fraction, or check the hardware."
            )
