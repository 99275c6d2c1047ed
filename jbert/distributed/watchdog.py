"""End a run that hangs, so that its launcher can resume it. docs/scale.md gives the allowances."""

import collections
import contextlib
import dataclasses
import faulthandler
import os
import threading
import time
from collections.abc import Hashable, Iterator
from typing import Literal

import jax

from jbert.distributed import hosts
from jbert.errors import EXIT_RUN_AGAIN

Kind = Literal["a step", "reading a batch", "logging", "evaluating", "compiling", "saving", "restoring"]

# The least that each kind of work is allowed, as a multiple of train.watchdog_seconds.
_ALLOWANCES: dict[Kind, int] = {
    "a step": 1,
    "reading a batch": 5,
    "logging": 10,
    "evaluating": 10,
    "compiling": 10,
    "saving": 15,
    "restoring": 15,
}
_TIMES_THE_LONGEST, _REMEMBERED = 10, 100
# Steps and saves run in the background, so the first two of a kind may return before any work is done.
_KNOWN_AFTER, _TIMES_WHILE_UNKNOWN = 3, 5
_TICKS_IN_A_STEP, _LONGEST_TICK = 10, 5.0
_BUSY_SHARE = 0.1  # of one core
_STDERR = 2


@dataclasses.dataclass
class _Work:
    kind: Kind
    allowance: float
    is_known: bool  # enough work of its kind has been timed
    seconds: float = 0.0


class _Watchdog:
    """A thread that times the current work. It counts ticks, so that a suspended process loses one at most."""

    def __init__(self, step_seconds: float) -> None:
        self.step_seconds, self.is_over = step_seconds, threading.Event()
        self.work: _Work | None = None
        self.durations: dict[Hashable, collections.deque[float]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_REMEMBERED)
        )
        self._tick = min(step_seconds / _TICKS_IN_A_STEP, _LONGEST_TICK)
        self._is_on_cpu = jax.default_backend() == "cpu"

    def watch(self) -> None:
        earlier_work, cpu_seconds, silences = None, time.process_time(), collections.Counter[str]()
        while not self.is_over.wait(self._tick):
            work, earlier_cpu_seconds, cpu_seconds = self.work, cpu_seconds, time.process_time()
            is_step = work is not None and work.kind == "a step"
            # While a host is busy with something else, the others wait for it in their next step.
            others, earlier_work = hosts.pulse(is_busy=not is_step and work is earlier_work), work
            if work is None:
                continue
            for host, is_busy in others.items():
                silences[host] = silences[host] + 1 if is_busy is None else 0
                if silences[host] * self._tick > self.step_seconds:
                    self._end_run(f"{host} has been silent for {self.step_seconds:,.0f} s")
            # A CPU can take any time over new work, so there only idle time counts until the work's length is known.
            is_computing = self._is_on_cpu and cpu_seconds - earlier_cpu_seconds > _BUSY_SHARE * self._tick
            is_excused = (is_step and any(others.values())) or (is_computing and not work.is_known)
            work.seconds = 0.0 if is_excused else work.seconds + self._tick
            if work.seconds > work.allowance:
                self._end_run(f"{work.kind} has taken over {work.allowance:,.0f} s on {hosts.name()}")

    def _end_run(self, reason: str) -> None:
        os.write(_STDERR, f"\nThe run hangs. These are the threads of {hosts.name()}:\n".encode())
        faulthandler.dump_traceback(_STDERR)
        if jax.process_count() > 1:
            time.sleep(2 * self._tick)  # so that the hosts that wait in the same step print theirs too
        hosts.end_all(
            f"The watchdog has ended the run, as {reason}. The same command resumes from the last checkpoint. "
            "If the run was only slow, raise train.watchdog_seconds.",
            EXIT_RUN_AGAIN,
        )


_watchdog: _Watchdog | None = None


@contextlib.contextmanager
def running(step_seconds: float | None) -> Iterator[None]:
    """Enforce the allowances of `watching` during the block. A step gets at least `step_seconds`; None is no limit."""
    global _watchdog
    if step_seconds is None:
        yield
        return
    _watchdog = watchdog = _Watchdog(step_seconds)
    threading.Thread(target=watchdog.watch, name="jbert-watchdog", daemon=True).start()
    try:
        yield
    finally:
        watchdog.is_over.set()
        _watchdog = None


@contextlib.contextmanager
def watching(kind: Kind, like: Hashable = None) -> Iterator[None]:
    """End the run if the block takes far longer than earlier ones of this kind and with the same `like`."""
    if not (watchdog := _watchdog):
        yield
        return
    durations, started = watchdog.durations[kind, like], time.monotonic()
    is_known = len(durations) >= _KNOWN_AFTER
    min_seconds = watchdog.step_seconds * _ALLOWANCES[kind] * (1 if is_known else _TIMES_WHILE_UNKNOWN)
    outer = watchdog.work
    watchdog.work = _Work(kind, max(min_seconds, _TIMES_THE_LONGEST * max(durations, default=0)), is_known)
    try:
        yield
    finally:
        watchdog.work = outer
    durations.append(time.monotonic() - started)
