"""Keep the devices fed: batches are built and copied over while earlier steps run."""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")

_AHEAD = 2


def prefetched(make: Callable[[int], Item], steps: Iterable[int]) -> Generator[Item, None, None]:
    pending: collections.deque[Future[Item]] = collections.deque()
    with ThreadPoolExecutor(1, thread_name_prefix="jbert-feed") as pool:
        for step in steps:
            pending.append(pool.submit(make, step))
            if len(pending) > _AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
