"""Turn Ctrl-C and SIGTERM into a request that the loop answers at a step's end."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_requested = threading.Event()


@contextlib.contextmanager
def _handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in _SIGNALS if on_main_thread}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
        _requested.clear()


@contextlib.contextmanager
def terminate_like_interrupt() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM too. This is for outside the training loop, where nothing needs saving."""

    def on_signal(*_: object) -> None:
        _requested.set()  # the loop checks this too, as Python drops an exception that is raised in a finalizer
        raise KeyboardInterrupt

    with _handling(on_signal):
        yield


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Yield an event that the first signal sets. A second Ctrl-C interrupts at once."""

    def on_signal(number: int, _: object) -> None:
        if _requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        _requested.set()

    with _handling(on_signal):
        yield _requested
