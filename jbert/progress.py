"""Progress on standard error: a bar on a terminal or in a notebook, plain lines anywhere else."""

import contextlib
import datetime
import html
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self

import rich.console
import rich.progress

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


class StderrHandler(logging.Handler):
    """Writes log records to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar swaps the stream to keep lines above itself.
        print("warning: " * (record.levelno >= logging.WARNING) + record.getMessage(), file=sys.stderr, flush=True)


@contextlib.contextmanager
def logging_shown() -> Iterator[None]:
    """Print what jbert logs, unless the caller has seen to that. A root handler is no sign: notebooks have one."""
    logger = logging.getLogger("jbert")
    if logger.handlers or logger.level or logger.isEnabledFor(logging.INFO):
        yield
        return
    logger.handlers, logger.propagate = [StderrHandler()], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.NOTSET)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    logger = logging.getLogger("jbert")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def table(rows: Sequence[tuple[str, str]]) -> str:
    """Labels, and their texts in a column."""
    width = max(len(label) for label, _ in rows) + 2
    return "\n".join(f"{label:<{width}}{text}" for label, text in rows)


def grid(rows: Sequence[Sequence[str]]) -> str:
    """Names at the left, and numbers aligned to the right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([name.ljust(first), *map(str.rjust, cells, others)] for name, *cells in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


class Progress:
    """A bar on a terminal or in a notebook, and plain lines elsewhere."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self._label, self._total = label, max(total, 1)
        self._done = self._done_at_start = done
        self._started = self._last_line = time.monotonic()
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn(label, markup=False),
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=rich.console.Console(stderr=True, force_jupyter=False),
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=self._total, completed=done)
        self._in_notebook = rich.console.Console().is_jupyter
        self._on_terminal = sys.stderr.isatty() and not self._in_notebook
        self._cell_output: Any = None

    def __enter__(self) -> Self:
        if self._on_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal:
            self._bar.stop()

    def skip(self, amount: int) -> None:
        """Count work that an earlier run did, which says nothing about the speed."""
        self._done += amount
        self._done_at_start += amount

    def advance(self, amount: int, detail: str, as_line: bool = False) -> None:
        """Off a terminal, a line is printed if `as_line` asks for one or if there has been none for a while."""
        self._done += amount
        if self._on_terminal:
            self._bar.update(self._task, completed=self._done, description=self._status(detail))
        elif self._in_notebook:
            self._show_in_notebook(detail)
        elif as_line or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info("%s %s", self._label, self._status(detail))

    def _show_in_notebook(self, detail: str) -> None:
        from IPython.display import HTML, display

        if self._cell_output and self._done < self._total and time.monotonic() - self._last_line < 0.2:
            return
        self._last_line = time.monotonic()
        bar = f'<progress value="{self._done}" max="{self._total}"></progress>'
        content = HTML(f"{html.escape(self._label)} {bar} {html.escape(self._status(detail))}")
        self._cell_output = self._cell_output or display(content, display_id=True)
        self._cell_output.update(content)

    def _status(self, detail: str) -> str:
        seconds_each = (time.monotonic() - self._started) / max(self._done - self._done_at_start, 1)
        left = datetime.timedelta(seconds=round(seconds_each * max(self._total - self._done, 0)))
        return f"{min(self._done / self._total, 1):4.0%}  {detail}  {left} left"
