"""Dropout, the residual sum and layer normalisation in one GPU kernel each way, on Pallas's Triton back end.

It draws the mask of `jbert.nn.dropout`. The forward pass keeps only the sum, from which the backward pass finds the
statistics again. Triton's arrays have powers of two as their sides, so a width of 768 is read as 512 and 256.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jbert import sharding
from jbert.nn import dropout
from jbert.types import Array, DropoutKey, Params

FORWARD_NAME, BACKWARD_NAME = "jbert_add_norm_forward", "jbert_add_norm_backward"

_TILE_TOKENS, _WARPS = 4, 8  # at a width of 1,024, a thread holds 16 values of each array
# Each program writes separate sums for the norm's parameters, so there are about as many as an H100 runs at once.
_BACKWARD_PROGRAMS, _FEWEST_BACKWARD_TOKENS = 256, 16


class _Options(NamedTuple):
    dropout_rate: float
    epsilon: float
    interpret: bool


def add_and_norm(
    residual: jax.Array,
    branch: jax.Array,
    norm: Params,
    epsilon: float,
    rate: float,
    key: DropoutKey | None,
    positions: Array | None = None,
) -> jax.Array:
    """Return `LayerNorm(residual + dropout(branch))` for [B, T, H], which may have been gathered from `positions`."""
    rows, length, width = branch.shape
    options = _Options(0 if key is None else rate, epsilon, sharding.compiles_for_cpu())
    seeds = dropout.row_seeds(key, rows) if key is not None and rate else jnp.zeros((2, rows), jnp.uint32)
    first_counters = width * jnp.asarray(jnp.arange(length) if positions is None else positions, jnp.uint32)
    token_seeds = jnp.stack(jnp.broadcast_arrays(seeds[0, :, None] + first_counters, seeds[1, :, None]), axis=-1)
    scale_and_bias = jnp.stack([norm["scale"], norm.get("bias", jnp.zeros(width))])

    def on_one_device(scale_and_bias: jax.Array, *by_token: jax.Array) -> jax.Array:
        flat = (array.reshape(-1, array.shape[-1]) for array in by_token)
        return _add_and_norm(options, scale_and_bias, *flat).reshape(by_token[0].shape)

    return sharding.on_own_rows(on_one_device, shared=1)(scale_and_bias, residual, branch, token_seeds)


def _pieces(width: int) -> list[slice]:
    """Cut the width into powers of two."""
    sizes = [1 << bit for bit in reversed(range(width.bit_length())) if width >> bit & 1]
    return [slice(stop - size, stop) for size, stop in zip(sizes, itertools.accumulate(sizes), strict=True)]


def _mean(pieces: Sequence[jax.Array]) -> jax.Array:
    """Return each token's mean over all pieces, as a column."""
    total = functools.reduce(jnp.add, (piece.sum(axis=1, keepdims=True) for piece in pieces))
    return total * (1 / sum(piece.shape[1] for piece in pieces))


def _normalize(options: _Options, pieces: Sequence[jax.Array]) -> tuple[list[jax.Array], jax.Array]:
    """Return the pieces with a mean of 0 and a variance of 1, and the inverse of each token's deviation."""
    pieces = [piece.astype(jnp.float32) for piece in pieces]
    mean = _mean(pieces)
    centred = [piece - mean for piece in pieces]
    inverse_std = jax.lax.rsqrt(_mean([piece * piece for piece in centred]) + options.epsilon)
    return [piece * inverse_std for piece in centred], inverse_std


def _drop(options: _Options, values: jax.Array, seeds: Any, tokens: Any, piece: slice) -> jax.Array:
    if not options.dropout_rate:
        return values
    columns = (piece.start + jnp.arange(values.shape[1])).astype(jnp.uint32)
    kept = dropout.is_kept(seeds[tokens, 0][:, None] + columns, seeds[tokens, 1][:, None], options.dropout_rate)
    return dropout.apply_mask(values, kept, options.dropout_rate)


def _forward_kernel(options: _Options, *refs: Any) -> None:
    scale_and_bias, residual, branch, seeds, output, total = refs
    pieces, sums = _pieces(branch.shape[1]), []
    for piece in pieces:
        dropped = _drop(options, branch[:, piece].astype(jnp.float32), seeds, slice(None), piece)
        sums.append((residual[:, piece].astype(jnp.float32) + dropped).astype(total.dtype))
        total[:, piece] = sums[-1]
    for piece, normed in zip(pieces, _normalize(options, sums)[0], strict=True):
        output[:, piece] = (normed * scale_and_bias[0, piece] + scale_and_bias[1, piece]).astype(output.dtype)


def _backward_kernel(options: _Options, *refs: Any) -> None:
    from jax.experimental import pallas as pl

    scale_and_bias, total, gradient, seeds, residual_gradient, branch_gradient, parameter_sums = refs
    pieces, tile = _pieces(total.shape[1]), math.gcd(total.shape[0], _TILE_TOKENS)

    def add_tile(number: jax.Array, sums: list[tuple[jax.Array, jax.Array]]) -> list[tuple[jax.Array, jax.Array]]:
        tokens, parts = pl.ds(number * tile, tile), range(len(pieces))
        normed, inverse_std = _normalize(options, [total[tokens, piece] for piece in pieces])
        incoming = [gradient[tokens, piece].astype(jnp.float32) for piece in pieces]
        scaled = [incoming[part] * scale_and_bias[0, pieces[part]] for part in parts]
        mean, along_normed = _mean(scaled), _mean([scaled[part] * normed[part] for part in parts])
        for part, piece in enumerate(pieces):
            outgoing = (scaled[part] - mean - normed[part] * along_normed) * inverse_std
            residual_gradient[tokens, piece] = outgoing.astype(total.dtype)
            branch_gradient[tokens, piece] = _drop(options, outgoing, seeds, tokens, piece).astype(total.dtype)
        return [(sums[part][0] + incoming[part] * normed[part], sums[part][1] + incoming[part]) for part in parts]

    zeros = [jnp.zeros((tile, piece.stop - piece.start), jnp.float32) for piece in pieces]
    sums = jax.lax.fori_loop(0, total.shape[0] // tile, add_tile, list(zip(zeros, zeros, strict=True)))
    for piece, (for_scale, for_bias) in zip(pieces, sums, strict=True):
        parameter_sums[0, piece], parameter_sums[1, piece] = for_scale.sum(axis=0), for_bias.sum(axis=0)


def _call(
    kernel: Callable[..., None],
    name: str,
    options: _Options,
    tokens: int,
    scale_and_bias: jax.Array,
    by_token: Sequence[jax.Array],
    results: Sequence[Any],
) -> Any:
    """Run a program for each group of so many tokens. It gets its share of the first axis of each input and result."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton

    programs = len(by_token[0]) // tokens

    def share(array: Any) -> Any:
        return pl.BlockSpec((array.shape[0] // programs, array.shape[1]), lambda program: (program, 0))

    return pl.pallas_call(
        functools.partial(kernel, options),
        out_shape=[jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results],
        grid=(programs,),
        in_specs=[pl.BlockSpec(scale_and_bias.shape, lambda _: (0, 0)), *map(share, by_token)],
        out_specs=[*map(share, results)],
        compiler_params=triton.CompilerParams(num_warps=_WARPS, num_stages=1),
        interpret=options.interpret,
        name=name,
    )(scale_and_bias, *by_token)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _add_and_norm(options: _Options, *arrays: jax.Array) -> jax.Array:
    return _forward(options, *arrays)[0]


def _forward(options: _Options, *arrays: jax.Array) -> tuple[jax.Array, tuple]:
    scale_and_bias, residual, branch, seeds = arrays
    tokens, inputs = math.gcd(len(branch), _TILE_TOKENS), [residual, branch, seeds]
    output, total = _call(_forward_kernel, FORWARD_NAME, options, tokens, scale_and_bias, inputs, [branch] * 2)
    return output, (scale_and_bias, total, seeds)


def _backward(options: _Options, residuals: tuple, gradient: jax.Array) -> tuple[jax.Array | None, ...]:
    scale_and_bias, total, seeds = residuals
    share = max(len(total) // _BACKWARD_PROGRAMS, _FEWEST_BACKWARD_TOKENS)
    tokens, inputs = math.gcd(len(total), 1 << (share.bit_length() - 1)), [total, gradient, seeds]
    results = [total, total, jax.ShapeDtypeStruct((2 * len(total) // tokens, total.shape[1]), jnp.float32)]
    *gradients, sums = _call(_backward_kernel, BACKWARD_NAME, options, tokens, scale_and_bias, inputs, results)
    return sums.reshape(-1, *scale_and_bias.shape).sum(axis=0), *gradients, None


_add_and_norm.defvjp(_forward, _backward)
