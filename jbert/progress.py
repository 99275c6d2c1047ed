"""Progress on standard error: a bar on a terminal or in a notebook, plain lines anywhere else."""

import contextlib
import datetime
import html
import logging
import math
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self

import rich.console
import rich.progress

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


class StderrHandler(logging.Handler):
    """A handler that writes log records to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar swaps the stream to keep lines above itself.
        print("warning: " * (record.levelno >= logging.WARNING) + record.getMessage(), file=sys.stderr, flush=True)


@contextlib.contextmanager
def logging_shown() -> Iterator[None]:
    """Print what jbert logs, unless the caller has set that up. Notebooks have a root handler, so that is ignored."""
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
    """Return a line for each label, with the texts lined up in a column."""
    width = max(len(label) for label, _ in rows) + 2
    return "\n".join(f"{label:<{width}}{text}" for label, text in rows)


def grid(rows: Sequence[Sequence[str]]) -> str:
    """Return the rows as lines, with the first column aligned left and the others right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([name.ljust(first), *map(str.rjust, cells, others)] for name, *cells in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


class Progress:
    """A bar on a terminal or in a notebook, and plain lines elsewhere."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        """`done` is the work that an earlier run did, which does not count towards the speed."""
        self._label, self._last_line = label, time.monotonic()
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn(label, markup=False),
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=rich.console.Console(stderr=True, force_jupyter=False),
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=math.inf,  # rich's half minute can be less than the time between two calls
        )
        self._bar.advance(self._bar.add_task("", total=max(total, 1), completed=done), 0)  # the speed counts from now
        self._task = self._bar.tasks[0]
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

    def advance(self, amount: int, detail: str, as_line: bool = False) -> None:
        """Count more work. Off a terminal, print a line if `as_line` is set or there has been none for a while."""
        self._bar.advance(self._task.id, amount)
        if self._on_terminal:
            self._bar.update(self._task.id, description=self._status(detail))
        elif self._in_notebook:
            self._show_in_notebook(detail)
        elif as_line or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info("%s %s", self._label, self._status(detail))

    def _show_in_notebook(self, detail: str) -> None:
        from IPython.display import HTML, display

        if self._cell_output and not self._task.finished and time.monotonic() - self._last_line < 0.2:
            return
        self._last_line = time.monotonic()
        bar = f'<progress value="{self._task.completed}" max="{self._task.total}"></progress>'
        content = HTML(f"{html.escape(self._label)} {bar} {html.escape(self._status(detail))}")
        self._cell_output = self._cell_output or display(content, display_id=True)
        self._cell_output.update(content)

    def _status(self, detail: str) -> str:
        seconds_left = max(self._task.remaining or 0, 0) / (self._task.speed or math.inf)
        return f"{self._task.percentage:3.0f}%  {detail}  {datetime.timedelta(seconds=round(seconds_left))} left"
