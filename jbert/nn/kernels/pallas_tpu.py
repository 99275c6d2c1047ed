"""Flash attention for TPUs, in Pallas.

One program takes a block of queries and 128 lanes, which hold one or more heads, and has the row's keys and values in
VMEM. So the projections are read as they lie, with no transposes. A head is picked by zeroing the others' lanes, which
costs nothing, as the matrix unit is 128 wide anyway.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jbert.nn.attention_dropout import Seeds, key_draws, query_draws
from jbert.nn.kernels import flash
from jbert.nn.kernels.flash import FORBIDDEN, Options, Softmax, Tables, TokenBlock, dot
from jbert.nn.masks import Projections

VMEM_BYTES = 16 * 2**20  # all that a v4 has, and what the compiler gives a kernel on a v5e

_LANES = 128
_LIVE_TILES = 8  # scores, two masks, weights, their gradients, and a transposed copy of two of them


def vmem_bytes(length: int, dtype: jnp.dtype) -> int:
    """Return the bytes that the backward pass holds, which exceed the forward pass's. Arrays have two buffers each."""
    block, length = _block_size(length), length + -length % _LANES
    whole_row = length * _LANES * (2 * 4 * dtype.itemsize + 2 * 4)  # keys, values and their gradients; two sums
    key_segments = 2 * length * 8 * 4  # a row takes 8 sublanes
    # Queries, contexts and their gradients; the log-sum-exp; and a column of segment ids, which takes 128 lanes.
    one_block = 2 * block * _LANES * (4 * dtype.itemsize + 2 * 4)
    return int(whole_row + key_segments + one_block + _LIVE_TILES * block * block * 4)


def _block_size(length: int) -> int:
    return 256 if -length % 256 < _LANES else _LANES


def _head_size(heads: int, size: int) -> int:
    return next(padded for padded in (32, 64, _LANES) if padded >= size and heads * padded % _LANES == 0)


class _Program:
    """One program's view of the tables."""

    def __init__(self, options: Options, head_size: int, refs: Sequence[Any]) -> None:
        from jax.experimental import pallas as pl

        self._block, self._head_size = options.block, head_size
        self._seeds, spans, self._query_segments, self._key_segments = refs
        self._group = pl.program_id(0) * pl.num_programs(1) + pl.program_id(1)
        span = 2 * (pl.program_id(0) * pl.num_programs(2) + pl.program_id(2))
        self.start, self.stop = spans[span], spans[span + 1]
        self._positions = pl.program_id(2) * self._block + jax.lax.broadcasted_iota(jnp.int32, (self._block, 1), 0)

    def heads(self) -> Iterator[tuple[jax.Array, Seeds]]:
        """Yield each of the program's heads, as a mask of its lanes and its dropout seeds."""
        lanes, count = jax.lax.broadcasted_iota(jnp.int32, (self._block, _LANES), 1), _LANES // self._head_size
        for head in range(count):
            in_head = (lanes >= head * self._head_size) & (lanes < (head + 1) * self._head_size)
            first = 2 * (self._group * count + head)
            yield in_head, (self._seeds[first], self._seeds[first + 1])

    def queries(self, seeds: Seeds) -> TokenBlock:
        return TokenBlock(self._positions, self._query_segments[...], query_draws(seeds, self._positions))

    def keys(self, number: jax.Array, seeds: Seeds) -> tuple[TokenBlock, Any]:
        """Return a block of keys, and its slice of the row."""
        from jax.experimental import pallas as pl

        start = pl.multiple_of(number * self._block, self._block)
        positions = start + jax.lax.broadcasted_iota(jnp.int32, (1, self._block), 1)
        keys = TokenBlock(positions, self._key_segments[number], (key_draws(seeds, positions),))
        return keys, pl.ds(start, self._block)


def _only(in_head: jax.Array, ref: Any) -> jax.Array:
    """Zero the other heads' lanes. This goes through float32, as older chips cannot select among 16-bit values."""
    return jnp.where(in_head, ref[...].astype(jnp.float32), 0.0).astype(ref.dtype)


def _forward_kernel(options: Options, program: _Program, *refs: Any) -> None:
    query, key, value, context, log_sum = refs

    def one_head(head_query: jax.Array, seeds: Seeds) -> tuple[jax.Array, jax.Array]:
        queries = program.queries(seeds)

        def add_keys(number: jax.Array, softmax: Softmax) -> Softmax:
            keys, at = program.keys(number, seeds)
            products = dot(head_query, key[at, :], transpose_right=True)
            return softmax.add(options, flash.tile(options, products, queries, keys), value[at, :])

        return jax.lax.fori_loop(program.start, program.stop, add_keys, Softmax.start(*query.shape)).result(options)

    contexts = log_sums = jnp.zeros(query.shape, jnp.float32)
    for in_head, seeds in program.heads():
        head_context, head_log_sum = one_head(_only(in_head, query), seeds)
        contexts, log_sums = jnp.where(in_head, head_context, contexts), jnp.where(in_head, head_log_sum, log_sums)
    context[...], log_sum[...] = contexts.astype(context.dtype), log_sums


def _backward_kernel(options: Options, program: _Program, *refs: Any) -> None:
    from jax.experimental import pallas as pl

    query, context, log_sum, gradient, key, value, query_result, key_result, value_result, key_sum, value_sum = refs
    dtype = query.dtype

    @pl.when(pl.program_id(2) == 0)
    def start_row() -> None:
        key_sum[...] = value_sum[...] = jnp.zeros(key_sum.shape, jnp.float32)

    def one_head(in_head: jax.Array, seeds: Seeds) -> jax.Array:
        head_query, head_gradient = _only(in_head, query), _only(in_head, gradient)
        head_log_sum = jnp.where(in_head, log_sum[...], FORBIDDEN).max(axis=1, keepdims=True)
        mean_gradient = (head_gradient.astype(jnp.float32) * context[...].astype(jnp.float32)).sum(1, keepdims=True)
        mean_gradient, queries = mean_gradient * options.kept_share, program.queries(seeds)

        def add_keys(number: jax.Array, total: jax.Array) -> jax.Array:
            keys, at = program.keys(number, seeds)
            tile = flash.tile(options, dot(head_query, key[at, :], transpose_right=True), queries, keys)
            weight_gradients = dot(head_gradient, value[at, :], transpose_right=True)
            weights, product_gradients = tile.gradients(options, head_log_sum, weight_gradients, mean_gradient)
            key_sum[at, :] += dot(product_gradients.T.astype(dtype), head_query)
            value_sum[at, :] += dot(weights.T.astype(dtype), head_gradient)
            return total + dot(product_gradients.astype(dtype), key[at, :])

        return jax.lax.fori_loop(program.start, program.stop, add_keys, jnp.zeros(query.shape, jnp.float32))

    query_gradient = jnp.zeros(query.shape, jnp.float32)
    for in_head, seeds in program.heads():
        query_gradient = jnp.where(in_head, one_head(in_head, seeds), query_gradient)
    query_result[...] = flash.query_or_key_gradient(options, query_gradient).astype(dtype)

    @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
    def end_row() -> None:
        key_result[...] = flash.query_or_key_gradient(options, key_sum[...]).astype(dtype)
        value_result[...] = flash.value_gradient(options, value_sum[...]).astype(dtype)


def _call(
    kernel: Callable[..., None],
    options: Options,
    tables: Tables,
    by_block: Sequence[jax.Array],
    by_row: Sequence[jax.Array],
    block_results: Sequence[Any],
    row_results: Sequence[Any] = (),
) -> list[jax.Array]:
    """Run a kernel on arrays of [B, L, heads, head size]. Results are given as types; those by row get a VMEM sum."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu

    rows, length, heads, head_size = shape = by_block[0].shape
    block, flat = options.block, (rows, length, heads * head_size)
    block_spec = pl.BlockSpec((None, block, _LANES), lambda row, group, number, *_: (row, number, group))
    row_spec = pl.BlockSpec((None, length, _LANES), lambda row, group, number, *_: (row, 0, group))
    table_specs = [
        pl.BlockSpec((None, block, 1), lambda row, group, number, *_: (row, number, 0)),
        pl.BlockSpec((None, length // block, 1, block), lambda row, *_: (row, 0, 0, 0)),
    ]
    table_arrays = [
        tables.seeds.ravel(),  # these two go to scalar memory, which pads every axis but the last
        tables.key_spans.ravel(),
        tables.segment_ids[:, :, None],
        tables.segment_ids.reshape(rows, -1, 1, block),
    ]
    count = len(table_arrays)
    results = pl.pallas_call(
        lambda *refs: kernel(options, _Program(options, head_size, refs[:count]), *refs[count:]),
        out_shape=[jax.ShapeDtypeStruct(flat, dtype) for dtype in (*block_results, *row_results)],
        grid_spec=tpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=count - len(table_specs),
            grid=(rows, heads * head_size // _LANES, length // block),
            in_specs=table_specs + [block_spec] * len(by_block) + [row_spec] * len(by_row),
            out_specs=[block_spec] * len(block_results) + [row_spec] * len(row_results),
            scratch_shapes=[tpu.VMEM((length, _LANES), jnp.float32)] * len(row_results),
        ),
        compiler_params=tpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        interpret=options.interpret,
    )(*table_arrays, *(array.reshape(flat) for array in (*by_block, *by_row)))
    return [result.reshape(shape) for result in results]


def _forward(options: Options, inputs: Projections, tables: Tables) -> tuple[jax.Array, jax.Array]:
    query, key, value = inputs
    context, log_sum = _call(_forward_kernel, options, tables, [query], [key, value], [query.dtype, jnp.float32])
    return context, log_sum


def _backward(
    options: Options, inputs: Projections, tables: Tables, context: jax.Array, log_sum: jax.Array, gradient: jax.Array
) -> Projections:
    query, key, value = inputs
    by_block, types = [query, context, log_sum, gradient], [query.dtype]
    return Projections(*_call(_backward_kernel, options, tables, by_block, [key, value], types, types * 2))


PASSES = flash.Passes(_block_size, _head_size, _forward, _backward)
