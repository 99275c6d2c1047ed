"""A process that runs the benchmark's parts, so that one that crashes or hangs costs that part alone."""

import contextlib
import logging
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import jax

from jbert.errors import first_line, message_and_status
from jbert.progress import StderrHandler


class PartFailedError(Exception):
    """A part raised an error, or its process died."""


class Worker:
    """Calls functions in a process of its own, which is started when it is needed and replaced after a failure."""

    def __init__(self, jax_on_cpu: bool = False) -> None:
        """With `jax_on_cpu`, JAX leaves the accelerator to another library."""
        self._jax_on_cpu = jax_on_cpu
        self._running: tuple[Any, Connection] | None = None

    def call(self, function: Callable[[], Any], seconds: float) -> Any:
        """Return what the function returns, or raise `PartFailedError`, or `TimeoutError` after so many seconds."""
        process, connection = self._running = self._running or self._start()
        try:
            connection.send(function)
            if not connection.poll(seconds):
                self.close(patience=0)
                raise TimeoutError
            result, failure = connection.recv()
        except (EOFError, ConnectionError):
            process.join()
            result, failure = None, f"its process ended with status {process.exitcode}"
        if failure:
            self.close()  # a device may be unusable after an error
            raise PartFailedError(failure)
        return result

    def close(self, patience: float = 1.5) -> None:
        """End the process, which frees the device's memory. It is killed if it has not left after so many seconds."""
        if self._running:
            (process, connection), self._running = self._running, None
            connection.close()
            process.join(patience)
            process.kill()
            with contextlib.suppress(ProcessLookupError, PermissionError):  # if it has started nothing
                os.killpg(process.pid, signal.SIGKILL)
            process.join()

    def _start(self) -> tuple[Any, Connection]:
        context = multiprocessing.get_context("spawn")
        parent_end, child_end = context.Pipe()
        process = context.Process(target=_serve, args=(child_end, self._jax_on_cpu))
        process.start()
        child_end.close()
        return process, parent_end


def _serve(connection: Connection, jax_on_cpu: bool) -> None:
    os.setsid()  # so that the compilers that it starts can be ended with it
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if jax_on_cpu:
        jax.config.update("jax_platforms", "cpu")
    logger = logging.getLogger("jbert")
    logger.handlers, logger.propagate = [StderrHandler()], False
    logger.setLevel(logging.WARNING)
    while True:
        try:
            function = connection.recv()
        except EOFError:
            return
        try:
            connection.send((function(), None))
        except Exception as error:
            if not message_and_status(error):
                traceback.print_exc()
            connection.send((None, f"{type(error).__name__}: {first_line(error)}"))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(0, signal.SIGKILL)
