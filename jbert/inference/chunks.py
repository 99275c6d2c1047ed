"""Take inputs a chunk at a time, which bounds the memory."""

import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from jbert.progress import Progress

log = logging.getLogger(__name__)

Item = TypeVar("Item")

CHUNK = 2048  # inputs that are packed together
_SECONDS_BETWEEN_LINES = 30


def chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, CHUNK)), [])


def in_chunks(label: str, items: Sequence[Item], work: Callable[[list[Item]], list[Any]]) -> list[Any]:
    if len(items) <= CHUNK:
        return work(list(items)) if items else []
    results = []
    with Progress(label, len(items)) as progress:
        for chunk in chunks(items):
            results += work(chunk)
            progress.advance(len(chunk), f"{len(results):,}/{len(items):,}")
    return results


def counted(items: Iterable[Item], what: str) -> Iterator[Item]:
    """Yield the items, and log now and then how many there have been."""
    last_line = time.monotonic()
    for count, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            log.info(f"Read {count:,} {what}.")
            last_line = time.monotonic()
