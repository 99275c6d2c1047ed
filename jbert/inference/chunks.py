"""Take inputs a chunk at a time, which bounds the memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from jbert.progress import Progress

Item = TypeVar("Item")

CHUNK = 2048  # inputs that are packed together


def chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, CHUNK)), [])


def in_chunks(label: str, items: Sequence[Item], work: Callable[[list[Item]], list[Any]]) -> list[Any]:
    if len(items) <= CHUNK:
        return work(list(items)) if items else []
    results = []
    with Progress(label, len(items)) as progress:
        for some in chunks(items):
            results += work(some)
            progress.advance(len(some), f"{len(results):,}/{len(items):,}")
    return results
