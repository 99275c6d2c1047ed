"""Keep the devices fed: batches are built and copied over while earlier steps run."""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from jbert import sharding
from jbert.types import Batch

Item = TypeVar("Item")

_AHEAD = 2


def place(mesh: Mesh, read: Callable[[np.ndarray], Batch], rows: np.ndarray) -> Batch:
    """Return the global batch of these rows on the devices. Each host reads only its share."""
    layout = sharding.rows_sharding(mesh)
    return jax.tree.map(
        lambda local: jax.make_array_from_process_local_data(layout, local, (len(rows), *local.shape[1:])),
        read(rows[sharding.own_rows(mesh, len(rows))]),
    )


def prefetched(make: Callable[[int], Item], steps: Iterable[int]) -> Generator[Item, None, None]:
    pending: collections.deque[Future[Item]] = collections.deque()
    with ThreadPoolExecutor(1, thread_name_prefix="jbert-feed") as pool:
        for step in steps:
            pending.append(pool.submit(make, step))
            if len(pending) > _AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
