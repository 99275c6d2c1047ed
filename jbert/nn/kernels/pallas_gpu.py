"""Flash attention for NVIDIA GPUs, on Pallas's Triton back end. docs/kernels.md says why it is not Mosaic GPU.

One program takes one block of one head. The backward pass uses no atomics, so its sums repeat exactly. Each head's
queries, keys and values lie side by side in one array, as one product writes them, and so do their gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jbert.nn import attention_dropout
from jbert.nn.kernels import flash
from jbert.nn.kernels.flash import Options, Softmax, Tables, TokenBlock, dot
from jbert.nn.masks import Projections

FORWARD_NAME, BACKWARD_NAME = "jbert_attention_forward", "jbert_attention_backward"

_BLOCK = 64  # the rows of one matrix instruction on an H100
_SMALLEST_HEAD = 16  # that Triton multiplies
_QUERY, _KEY, _VALUE = range(3)


def _at(block: jax.Array) -> Any:
    from jax.experimental import pallas as pl

    return pl.ds(block * _BLOCK, _BLOCK)


def _part(joined: Any, part: int, block: jax.Array) -> tuple[Any, Any]:
    """Return the index of a block's queries, keys or values in a head's joined projections."""
    from jax.experimental import pallas as pl

    size = joined.shape[1] // 3
    return _at(block), pl.ds(part * size, size)


def _tokens(segment_ids: Any, draws: Any, part: int, block: jax.Array, axis: int) -> TokenBlock:
    """Return a block's tokens, as queries or as keys, laid along this axis of a tile."""
    drawn = [] if draws is None else [draws[row, _at(block)] for row in ((0, 1) if part == _QUERY else (2,))]
    vectors = block * _BLOCK + jnp.arange(_BLOCK), segment_ids[_at(block)], *drawn
    positions, segments, *drawn = (jnp.expand_dims(vector, 1 - axis) for vector in vectors)
    return TokenBlock(positions, segments, tuple(drawn))


def _flushing_exp2(values: jax.Array) -> jax.Array:
    """Compute `exp2` in one instruction. Triton's takes four, to keep denormal results that no softmax needs."""
    from jax.experimental.pallas import triton

    result = jax.ShapeDtypeStruct(values.shape, values.dtype)
    return triton.elementwise_inline_asm(
        "ex2.approx.ftz.f32 $0, $1;", args=[values], constraints="=f,f", pack=1, result_shape_dtypes=[result]
    )[0]


def _forward_kernel(options: Options, block: jax.Array, *refs: Any) -> None:
    joined, segment_ids, draws, spans, context, log_sum = refs
    query, queries = joined[_part(joined, _QUERY, block)], _tokens(segment_ids, draws, _QUERY, block, 0)

    def add_keys(other: jax.Array, softmax: Softmax) -> Softmax:
        products = dot(query, joined[_part(joined, _KEY, other)], transpose_right=True)
        tile = flash.tile(options, products, queries, _tokens(segment_ids, draws, _KEY, other, 1))
        return softmax.add(options, tile, joined[_part(joined, _VALUE, other)])

    softmax = jax.lax.fori_loop(spans[block, 0], spans[block, 1], add_keys, Softmax.start(*query.shape))
    block_context, block_log_sum = softmax.result(options)
    context[_at(block), :] = block_context.astype(context.dtype)
    log_sum[_at(block)] = block_log_sum.sum(axis=1)  # Triton cannot drop an axis in any other way


def _backward_kernel(options: Options, block: jax.Array, *refs: Any) -> None:
    joined, gradient, log_sum, mean_gradient, segment_ids, draws, spans, result = refs
    dtype, zeros = joined.dtype, jnp.zeros((_BLOCK, gradient.shape[1]), jnp.float32)

    # The block as keys. Its tiles are transposed, so that no product needs a transposed left side.
    key, value = joined[_part(joined, _KEY, block)], joined[_part(joined, _VALUE, block)]
    keys = _tokens(segment_ids, draws, _KEY, block, 0)

    def add_queries(other: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        other_query, other_gradient = joined[_part(joined, _QUERY, other)], gradient[_at(other), :]
        products = dot(key, other_query, transpose_right=True)
        tile = flash.tile(options, products, _tokens(segment_ids, draws, _QUERY, other, 1), keys)
        weights, product_gradients = tile.gradients(
            options,
            log_sum[_at(other)][None, :],
            dot(value, other_gradient, transpose_right=True),
            mean_gradient[_at(other)][None, :] * options.kept_share,
        )
        return (
            sums[0] + dot(product_gradients.astype(dtype), other_query),
            sums[1] + dot(weights.astype(dtype), other_gradient),
        )

    key_sum, value_sum = jax.lax.fori_loop(spans[block, 2], spans[block, 3], add_queries, (zeros, zeros))
    result[_part(result, _KEY, block)] = flash.query_or_key_gradient(options, key_sum).astype(dtype)
    result[_part(result, _VALUE, block)] = flash.value_gradient(options, value_sum).astype(dtype)

    # The block as queries.
    query, queries = joined[_part(joined, _QUERY, block)], _tokens(segment_ids, draws, _QUERY, block, 0)
    block_gradient, block_log_sum = gradient[_at(block), :], log_sum[_at(block)][:, None]
    block_mean = mean_gradient[_at(block)][:, None] * options.kept_share

    def add_keys(other: jax.Array, total: jax.Array) -> jax.Array:
        other_key = joined[_part(joined, _KEY, other)]
        products = dot(query, other_key, transpose_right=True)
        tile = flash.tile(options, products, queries, _tokens(segment_ids, draws, _KEY, other, 1))
        weight_gradients = dot(block_gradient, joined[_part(joined, _VALUE, other)], transpose_right=True)
        _, product_gradients = tile.gradients(options, block_log_sum, weight_gradients, block_mean)
        return total + dot(product_gradients.astype(dtype), other_key)

    query_sum = jax.lax.fori_loop(spans[block, 0], spans[block, 1], add_keys, zeros)
    result[_part(result, _QUERY, block)] = flash.query_or_key_gradient(options, query_sum).astype(dtype)


def _dropout_draws(tables: Tables) -> jax.Array:
    """Return each token's three draws, [B, heads, 3, L]. A thread would otherwise hash every key of its tiles."""
    seeds, places = (tables.seeds[..., :1], tables.seeds[..., 1:]), jnp.arange(tables.segment_ids.shape[1])
    return jnp.stack([*attention_dropout.query_draws(seeds, places), attention_dropout.key_draws(seeds, places)], 2)


def _call(
    kernel: Callable[..., None],
    name: str,
    options: Options,
    inputs: Sequence[jax.Array],
    tables: Tables,
    results: Sequence[jax.ShapeDtypeStruct],
) -> Any:
    """Inputs and results are [B, L, heads, size] or [B, heads, L]. A program sees one head of one row."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton

    def one_head(array: Any) -> Any:
        if array.ndim == 4:
            return pl.BlockSpec((None, array.shape[1], None, array.shape[3]), lambda _, head, row: (row, 0, head, 0))
        return pl.BlockSpec((None, None, array.shape[2]), lambda _, head, row: (row, head, 0))

    rows, length, heads, _ = inputs[0].shape
    spans = jnp.concatenate([tables.key_spans, tables.query_spans], axis=-1)
    draws = _dropout_draws(tables) if options.dropout_rate else None
    table_specs = [
        pl.BlockSpec((None, length), lambda _, head, row: (row, 0)),
        None if draws is None else pl.BlockSpec((None, None, 3, length), lambda _, head, row: (row, head, 0, 0)),
        pl.BlockSpec((None, *spans.shape[1:]), lambda _, head, row: (row, 0, 0)),
    ]
    options = options if options.interpret else options._replace(exp2=_flushing_exp2)
    return pl.pallas_call(
        lambda *refs: kernel(options, pl.program_id(0), *refs),
        out_shape=results,
        grid=(length // _BLOCK, heads, rows),
        in_specs=[*map(one_head, inputs), *table_specs],
        out_specs=[*map(one_head, results)],
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=options.interpret,
        name=name,
    )(*inputs, tables.segment_ids, draws, spans)


def _forward(options: Options, inputs: Projections, tables: Tables) -> tuple[jax.Array, jax.Array]:
    rows, length, heads, _ = shape = inputs.query.shape
    results = [jax.ShapeDtypeStruct(shape, inputs.query.dtype), jax.ShapeDtypeStruct((rows, heads, length), "float32")]
    # Where the three were split from one product's result, XLA cancels the split against this.
    joined = jnp.concatenate(inputs, axis=-1)
    return tuple(_call(_forward_kernel, FORWARD_NAME, options, [joined], tables, results))


def _backward(
    options: Options, inputs: Projections, tables: Tables, context: jax.Array, log_sum: jax.Array, gradient: jax.Array
) -> Projections:
    mean_gradient = (context.astype(jnp.float32) * gradient.astype(jnp.float32)).sum(axis=-1).swapaxes(1, 2)
    joined = jnp.concatenate(inputs, axis=-1)
    arrays, results = [joined, gradient, log_sum, mean_gradient], [jax.ShapeDtypeStruct(joined.shape, joined.dtype)]
    (result,) = _call(_backward_kernel, BACKWARD_NAME, options, arrays, tables, results)
    return Projections(*jnp.split(result, 3, axis=-1))


PASSES = flash.Passes(
    block_size=lambda length: _BLOCK,
    head_size=lambda heads, size: max(2 ** (size - 1).bit_length(), _SMALLEST_HEAD),
    forward=_forward,
    backward=_backward,
)
