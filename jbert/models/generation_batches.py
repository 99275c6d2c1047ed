"""Generate for any number of inputs: by length, in a few compiled shapes, on every device of a mesh."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jbert import sharding
from jbert.distributed.mesh import platform_of
from jbert.models.beam_search import beam_search
from jbert.models.generation import Decoding, Prompts, generate
from jbert.models.network import Network
from jbert.types import Params, Tokens

_TEXTS_ON_CPU, _TEXTS_ON_ACCELERATOR = 64, 256  # on each device, beams included
_CACHE_BYTES = 2**31  # on each device
_SHAPE_STEP = 16  # lengths are rounded up to this times a power of two, so that few shapes are compiled


class Prompt(NamedTuple):
    """One input to generate from."""

    ids: Sequence[int]
    budget: int  # the most tokens to add
    least: int = 0  # the fewest to add before an end token
    source: Sequence[int] = ()  # of an encoder-decoder


class BatchGenerator:
    """Generates in batches. The tokens that a prompt gets depend only on that prompt and the settings."""

    def __init__(self, network: Network, mesh: Mesh) -> None:
        self._network, self._mesh, self._program = network, mesh, functools.cache(self._new_program)

    def __call__(
        self,
        params: Params,
        prompts: Sequence[Prompt],
        decoding: Decoding,
        seed: int = 0,
        advance: Callable[[int], None] = lambda count: None,
    ) -> list[list[int]]:
        added: list[list[int]] = [[] for _ in prompts]
        steps, layout = _rounded(max(prompt.budget for prompt in prompts)), sharding.rows_sharding(self._mesh)
        for numbers, rows, length in self._batches(prompts, steps, decoding.beams):
            batch = to_prompts([prompts[number] for number in numbers], rows, length, seed)
            placed = jax.tree.map(
                lambda array: jax.make_array_from_callback(array.shape, layout, array.__getitem__), batch
            )
            new, counts = jax.device_get(self._program(decoding, steps)(params, placed))
            for number, ids, count in zip(numbers, new, counts, strict=False):
                added[number] = ids[:count].tolist()
            if len(numbers) < len(prompts):
                advance(len(numbers))
        return added

    def _batches(self, prompts: Sequence[Prompt], steps: int, beams: int) -> Iterator[tuple[list[int], int, int]]:
        """Yield each batch's prompt numbers, rows and length. Similar lengths go together."""
        architecture, shards = self._network.architecture, sharding.row_shards(self._mesh)
        sizes, multiple = [len(prompt.source or prompt.ids) for prompt in prompts], architecture.row_multiple
        most = max((_TEXTS_ON_CPU if platform_of(self._mesh) == "cpu" else _TEXTS_ON_ACCELERATOR) // beams, 1)

        def length_of(number: int) -> int:
            if multiple:
                return -(-sizes[number] // multiple) * multiple
            return min(_rounded(sizes[number]), architecture.max_positions)

        order = sorted(range(len(prompts)), key=lambda number: -sizes[number])
        for _, group in itertools.groupby(order, lambda number: multiple and length_of(number)):
            left = list(group)
            needed = 2 ** (-(-len(left) // shards) - 1).bit_length()  # the last batch is filled up, to reuse a shape
            while left:
                length, layers = length_of(left[0]), architecture.decoder_layers or architecture.layers
                row_bytes = 8 * layers * architecture.attention_size * (length + steps * beams)
                rows = shards * min(most, max(_CACHE_BYTES // row_bytes, 1), needed)
                yield left[:rows], rows, length
                left = left[rows:]

    def _new_program(self, decoding: Decoding, steps: int) -> Callable[..., Any]:
        run = functools.partial(beam_search if decoding.beams > 1 else generate, self._network, decoding, steps)
        return jax.jit(sharding.on_mesh(self._mesh, run), out_shardings=sharding.replicated(self._mesh))


def to_prompts(prompts: Sequence[Prompt], rows: int, length: int, seed: int) -> Prompts:
    """Pad prompts to a batch. `length` is that of the sources, or if there are none, of the prompts."""
    has_sources = bool(prompts[0].source)
    ids, seeds = np.zeros((rows, 1 if has_sources else length), np.int32), np.zeros((rows, 2), np.uint32)
    (lengths, budgets, least), (sources, is_real) = np.zeros((3, rows), np.int32), np.zeros((2, rows, length), np.int32)
    for row, prompt in enumerate(prompts):
        lengths[row], budgets[row], least[row] = len(prompt.ids), prompt.budget, prompt.least
        ids[row, : len(prompt.ids)] = prompt.ids
        sources[row, : len(prompt.source)], is_real[row, : len(prompt.source)] = prompt.source, 1
        seeds[row] = seed, zlib.crc32(np.array(prompt.source or prompt.ids, "<i4").tobytes())
    source = Tokens(sources, np.zeros_like(sources), np.tile(np.arange(length, dtype=np.int32), (rows, 1)), is_real)
    return Prompts(ids, lengths, budgets, least, seeds, source if has_sources else None)


def _rounded(length: int) -> int:
    return int(_SHAPE_STEP * 2 ** ((length - 1) // _SHAPE_STEP).bit_length())
