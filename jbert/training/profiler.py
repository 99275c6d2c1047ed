"""A trace of a few steps, for XProf or Perfetto."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Self

import jax

from jbert.types import TrainState

log = logging.getLogger(__name__)

_STEPS = 5


class Profiler:
    """Starts and stops the trace at the right steps."""

    def __init__(self, folder: Path, first_step: int | None) -> None:
        self._folder, self._first_step, self._tracing = folder, first_step, False

    def __enter__(self) -> Self:
        return self

    def after_step(self, step: int, state: Callable[[], TrainState]) -> None:
        should_trace = self._first_step is not None and 0 <= step + 1 - self._first_step < _STEPS
        if should_trace != self._tracing:
            jax.block_until_ready(state())
            if should_trace:
                jax.profiler.start_trace(self._folder)
                self._tracing = True
            else:
                self.__exit__()

    def __exit__(self, *_: object) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            log.info("The profiler's trace is in the work directory, under tensorboard/plugins/profile.")
