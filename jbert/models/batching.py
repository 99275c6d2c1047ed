"""Run a model over any number of sequences: packed by length into a few compiled shapes, on every device of a mesh."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jbert import sharding
from jbert.data.rows.sequences import Shape, TokenSequence, pack_rows, to_batch
from jbert.distributed.mesh import place, platform_of
from jbert.types import Batch, Params

_ROW_LENGTHS = (128, 512, 2048)  # and the longest that the model reads
_TOKENS_ON_CPU, _TOKENS_ON_ACCELERATOR = 1024, 16_384  # in a full batch, on each device
_SPARSE = 8  # a row has one output slot for every 8 positions, unless the sequences ask for more


class BatchRunner:
    """Packs sequences into batches, runs a jitted function on them, and returns the outputs for each sequence."""

    def __init__(
        self,
        forward: Callable[[Params, Batch], jax.Array],
        head: str,
        mesh: Mesh,
        max_length: int,
        row_multiple: int | None = None,
    ) -> None:
        """`forward` returns [rows, slots, ...], for the batch's target positions under the name `head`.

        With a `row_multiple`, each sequence has a row to itself, padded to a multiple of that.
        """
        self._row_multiple = row_multiple
        self._head, self._mesh, self._max_length = head, mesh, max_length
        replicated = sharding.replicated(mesh) if mesh.is_multi_process else None
        self._forward = jax.jit(sharding.on_mesh(mesh, forward), out_shardings=replicated)

    def __call__(self, params: Params, sequences: Sequence[TokenSequence]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each sequence's number and the outputs at its positions, in no particular order."""
        pending: collections.deque[tuple[list[list[int]], Any]] = collections.deque()

        def results() -> Iterator[tuple[int, np.ndarray]]:
            rows, outputs = pending.popleft()
            for row, values in zip(rows, np.asarray(outputs), strict=False):
                ends = np.cumsum([len(sequences[number].at) for number in row])
                yield from zip(row, np.split(values, ends), strict=False)

        for rows, shape in self._batches(sequences):
            batch = to_batch([[sequences[number] for number in row] for row in rows], shape, self._head)
            pending.append((rows, self._forward(params, place(self._mesh, batch.take, np.arange(shape.rows)))))
            # The devices work on one batch while the last is handed on, unless two batches' collectives could cross.
            if len(pending) > 1 or self._mesh.is_multi_process:
                yield from results()
        if pending:
            yield from results()

    def _batches(self, sequences: Sequence[TokenSequence]) -> Iterator[tuple[list[list[int]], Shape]]:
        sizes = [(len(tokens.ids), len(tokens.at)) for tokens in sequences]
        lengths = [0, *(length for length in _ROW_LENGTHS if length < self._max_length), self._max_length]
        if multiple := self._row_multiple:
            lengths = sorted({0, *(-(-tokens // multiple) * multiple for tokens, _ in sizes)})
        on_cpu, shards = platform_of(self._mesh) == "cpu", sharding.row_shards(self._mesh)
        for shorter, length in itertools.pairwise(lengths):
            numbers = [number for number, (tokens, _) in enumerate(sizes) if shorter < tokens <= length]
            is_sparse = all(sizes[number][1] <= -(-sizes[number][0] // _SPARSE) for number in numbers)
            slots = -(-length // _SPARSE) if is_sparse else length
            packed_sizes = [(length, slots) if self._row_multiple else sizes[number] for number in numbers]
            rows = [[numbers[n] for n in row] for row in pack_rows(packed_sizes, length, slots)]
            full = max((_TOKENS_ON_CPU if on_cpu else _TOKENS_ON_ACCELERATOR) // length, 1) * shards
            count = shards if len(rows) <= max(shards, full // 2) else full
            for first in range(0, len(rows), count):
                yield rows[first : first + count], Shape(count, length, slots)
