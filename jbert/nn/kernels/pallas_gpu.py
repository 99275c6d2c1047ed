"""Flash attention for NVIDIA GPUs, on Pallas's Triton back end. docs/kernels.md says why it is not Mosaic GPU.

One program takes one block of one head. The backward pass uses no atomics, so its sums repeat exactly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jbert.nn.kernels import flash
from jbert.nn.kernels.flash import Options, Softmax, Tables, TokenBlock, dot
from jbert.nn.masks import Projections

FORWARD_NAME, BACKWARD_NAME = "jbert_attention_forward", "jbert_attention_backward"

_BLOCK = 64  # the rows of one matrix instruction on an H100
_SMALLEST_HEAD = 16  # that Triton multiplies


def _at(block: jax.Array) -> Any:
    from jax.experimental import pallas as pl

    return pl.ds(block * _BLOCK, _BLOCK)


def _block(tokens: Any, number: jax.Array, axis: int) -> TokenBlock:
    """Laid along this axis of a tile."""
    parts = number * _BLOCK + jnp.arange(_BLOCK), tokens[0, _at(number)], tokens[1, _at(number)]
    return TokenBlock(*(jnp.expand_dims(part, 1 - axis) for part in parts))


def _forward_kernel(options: Options, own: jax.Array, *refs: Any) -> None:
    query, key, value, tokens, seeds, spans, context, log_sum = refs
    own_query, queries, own_seeds = query[_at(own), :], _block(tokens, own, 0), (seeds[0], seeds[1])

    def add_keys(other: jax.Array, softmax: Softmax) -> Softmax:
        products = dot(own_query, key[_at(other), :], transpose_right=True)
        scores, kept = flash.tile(options, products, queries, _block(tokens, other, 1), own_seeds)
        return softmax.add(scores, kept, value[_at(other), :])

    softmax = jax.lax.fori_loop(spans[own, 0], spans[own, 1], add_keys, Softmax.start(*own_query.shape))
    own_context, own_log_sum = softmax.result(options)
    context[_at(own), :] = own_context.astype(context.dtype)
    log_sum[_at(own)] = own_log_sum.sum(axis=1)  # Triton cannot drop an axis in any other way


def _backward_kernel(options: Options, own: jax.Array, *refs: Any) -> None:
    query, key, value, gradient, log_sum, mean_gradient, tokens, seeds, spans, *results = refs
    own_seeds, own_block, dtype = (seeds[0], seeds[1]), _block(tokens, own, 0), query.dtype
    zeros = jnp.zeros((_BLOCK, query.shape[1]), jnp.float32)

    # The block as keys. Its tiles are transposed, so that no product needs a transposed left side.
    own_key, own_value = key[_at(own), :], value[_at(own), :]

    def add_queries(other: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        their_query, their_gradient = query[_at(other), :], gradient[_at(other), :]
        products = dot(own_key, their_query, transpose_right=True)
        weights, product_gradients = flash.tile_gradients(
            options,
            *flash.tile(options, products, _block(tokens, other, 1), own_block, own_seeds),
            log_sum[_at(other)][None, :],
            dot(own_value, their_gradient, transpose_right=True),
            mean_gradient[_at(other)][None, :],
        )
        return (
            sums[0] + dot(product_gradients.astype(dtype), their_query),
            sums[1] + dot(weights.astype(dtype), their_gradient),
        )

    key_gradient, value_gradient = jax.lax.fori_loop(spans[own, 2], spans[own, 3], add_queries, (zeros, zeros))
    results[1][_at(own), :], results[2][_at(own), :] = key_gradient.astype(dtype), value_gradient.astype(dtype)

    # The block as queries.
    own_query, own_gradient = query[_at(own), :], gradient[_at(own), :]
    own_log_sum, own_mean_gradient = log_sum[_at(own)][:, None], mean_gradient[_at(own)][:, None]

    def add_keys(other: jax.Array, total: jax.Array) -> jax.Array:
        their_key = key[_at(other), :]
        products = dot(own_query, their_key, transpose_right=True)
        _, product_gradients = flash.tile_gradients(
            options,
            *flash.tile(options, products, own_block, _block(tokens, other, 1), own_seeds),
            own_log_sum,
            dot(own_gradient, value[_at(other), :], transpose_right=True),
            own_mean_gradient,
        )
        return total + dot(product_gradients.astype(dtype), their_key)

    results[0][_at(own), :] = jax.lax.fori_loop(spans[own, 0], spans[own, 1], add_keys, zeros).astype(dtype)


def _call(
    kernel: Callable[..., None],
    name: str,
    options: Options,
    inputs: Sequence[jax.Array],
    tables: Tables,
    results: Sequence[jax.ShapeDtypeStruct],
) -> Any:
    """Inputs and results are [B, L, heads, head size] or [B, heads, L]. A program sees one head of one row."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton

    def one_head(array: Any) -> Any:
        if array.ndim == 4:
            return pl.BlockSpec((None, array.shape[1], None, array.shape[3]), lambda _, head, row: (row, 0, head, 0))
        return pl.BlockSpec((None, None, array.shape[2]), lambda _, head, row: (row, head, 0))

    def one_row(array: jax.Array) -> Any:
        return pl.BlockSpec((None, *array.shape[1:]), lambda _, head, row: (row, 0, 0))

    rows, length, heads, _ = inputs[0].shape
    tokens = jnp.stack(jnp.broadcast_arrays(tables.segment_ids, tables.counters), axis=1)
    spans = jnp.concatenate([tables.key_spans, tables.query_spans], axis=-1)
    return pl.pallas_call(
        lambda *refs: kernel(options, pl.program_id(0), *refs),
        out_shape=results,
        grid=(length // _BLOCK, heads, rows),
        in_specs=[*map(one_head, inputs), one_row(tokens), one_head(tables.seeds), one_row(spans)],
        out_specs=[*map(one_head, results)],
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=options.interpret,
        name=name,
    )(*inputs, tokens, tables.seeds, spans)


def _forward(options: Options, inputs: Projections, tables: Tables) -> tuple[jax.Array, jax.Array]:
    rows, length, heads, _ = shape = inputs.query.shape
    results = [jax.ShapeDtypeStruct(shape, inputs.query.dtype), jax.ShapeDtypeStruct((rows, heads, length), "float32")]
    return tuple(_call(_forward_kernel, FORWARD_NAME, options, inputs, tables, results))


def _backward(
    options: Options, inputs: Projections, tables: Tables, context: jax.Array, log_sum: jax.Array, gradient: jax.Array
) -> Projections:
    mean_gradient = (context.astype(jnp.float32) * gradient.astype(jnp.float32)).sum(axis=-1).swapaxes(1, 2)
    results = [jax.ShapeDtypeStruct(context.shape, context.dtype)] * 3
    arrays = [*inputs, gradient, log_sum, mean_gradient]
    return Projections(*_call(_backward_kernel, BACKWARD_NAME, options, arrays, tables, results))


PASSES = flash.Passes(
    block_size=lambda length: _BLOCK,
    head_size=lambda heads, size: max(2 ** (size - 1).bit_length(), _SMALLEST_HEAD),
    forward=_forward,
    backward=_backward,
)
