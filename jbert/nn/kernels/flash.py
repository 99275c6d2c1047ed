"""What jbert's two Pallas kernels share: flash attention on packed rows, with plain attention's dropout mask.

A tile is a block of queries against a block of keys. Each operation on a tile counts, so the scores' scale is folded
into one multiply-add before `exp2`, which is what the chips compute, and dropout's factor is applied to the results.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jbert import sharding
from jbert.nn import attention_dropout
from jbert.nn.dropout import row_seeds
from jbert.nn.masks import Mask, Projections
from jbert.types import DropoutKey

RESIDUALS = "attention_residuals"  # what a kernel's backward pass needs, and remat may keep

# A power of two, so that its product with the scale is exact, whether or not that is fused with a subtraction.
FORBIDDEN = -(2.0**100)


class Options(NamedTuple):
    """What is fixed when a kernel is compiled."""

    block: int
    scale: float
    dropout_rate: float
    window: int
    causal: bool
    interpret: bool
    exp2: Callable[[jax.Array], jax.Array] = jnp.exp2

    @property
    def log2_scale(self) -> float:
        """The factor that turns the product of a query and a key into a score in units of log 2."""
        return self.scale * math.log2(math.e)

    @property
    def kept_share(self) -> float:
        return 1 - self.dropout_rate


class Tables(NamedTuple):
    """What a kernel reads beside the projections. All are int32."""

    segment_ids: jax.Array  # [B, L]
    seeds: jax.Array  # [B, heads, 2]: each head's two dropout seeds
    key_spans: jax.Array  # [B, blocks, 2]: the first block of keys that a block of queries sees, and the last plus one
    query_spans: jax.Array  # [B, blocks, 2]: likewise, the blocks of queries that see a block of keys


class Passes(NamedTuple):
    """A platform's two passes, and the shapes that they need."""

    block_size: Callable[[int], int]  # for a length
    head_size: Callable[[int, int], int]  # what to pad to, for a number of heads and their size
    forward: Callable[[Options, Projections, Tables], tuple[jax.Array, jax.Array]]  # the context and the log-sum-exp
    backward: Callable[[Options, Projections, Tables, jax.Array, jax.Array, jax.Array], Projections]


def attend(passes: Passes, inputs: Projections, mask: Mask, rate: float, rng: DropoutKey | None) -> jax.Array:
    rows, length, heads, head_size = inputs.query.shape
    block = passes.block_size(length)
    options = Options(block, head_size**-0.5, rate, mask.window, mask.causal, sharding.compiles_for_cpu())
    seeds = row_seeds(rng, rows) if rng is not None and rate else jnp.zeros((2, rows), jnp.uint32)
    seeds = jnp.stack(jnp.broadcast_arrays(*attention_dropout.head_seeds(seeds[..., None], np.arange(heads))), axis=-1)

    def on_one_device(by_head: tuple[Projections, jax.Array], segment_ids: jax.Array) -> jax.Array:
        inputs, seeds = by_head
        extra_tokens = -length % block
        extra_size = passes.head_size(inputs.query.shape[2], head_size) - head_size
        padded = jax.tree.map(lambda part: jnp.pad(part, [(0, 0), (0, extra_tokens), (0, 0), (0, extra_size)]), inputs)
        segment_ids = jnp.pad(segment_ids.astype(jnp.int32), [(0, 0), (0, extra_tokens)], constant_values=-1)
        tables = Tables(segment_ids, seeds[:, 0].astype(jnp.int32), *block_spans(options, segment_ids))
        return _attend(passes, options, padded, tables)[:, :length, :, :head_size]

    return sharding.on_each_device(on_one_device, (inputs, seeds[:, None]), mask.segment_ids)


def block_spans(options: Options, segment_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the key spans and the query spans of `Tables`. Tiles outside them are skipped."""
    # Padding ends a row, so it counts as the highest segment. Otherwise its block would seem to span them all.
    segments = jnp.where(segment_ids > 0, segment_ids, np.iinfo(np.int32).max)
    segments = segments.reshape(len(segments), -1, options.block)
    lowest, highest, count = segments.min(axis=2), segments.max(axis=2), segments.shape[1]
    needed = (lowest[:, :, None] <= highest[:, None, :]) & (highest[:, :, None] >= lowest[:, None, :])
    numbers = np.arange(count, dtype=np.int32)
    blocks_back = numbers[:, None] - numbers
    if options.window:
        needed &= (np.abs(blocks_back) - 1) * options.block < options.window // 2
    if options.causal:
        needed &= blocks_back >= 0

    def spans(needed: jax.Array) -> jax.Array:
        start, stop = jnp.where(needed, numbers, count).min(axis=2), jnp.where(needed, numbers + 1, 0).max(axis=2)
        return jnp.stack([start, stop], axis=-1)

    return spans(needed), spans(needed.swapaxes(1, 2))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(passes: Passes, options: Options, inputs: Projections, tables: Tables) -> jax.Array:
    return passes.forward(options, inputs, tables)[0]


def _forward(passes: Passes, options: Options, inputs: Projections, tables: Tables) -> tuple[jax.Array, tuple]:
    context, log_sum = (checkpoint_name(part, RESIDUALS) for part in passes.forward(options, inputs, tables))
    return context, (inputs, tables, context, log_sum)


def _backward(passes: Passes, options: Options, residuals: tuple, gradient: jax.Array) -> tuple[Projections, None]:
    inputs, tables, context, log_sum = residuals
    return passes.backward(options, inputs, tables, context, log_sum, gradient), None


_attend.defvjp(_forward, _backward)


class TokenBlock(NamedTuple):
    """A block's tokens, as columns or as rows, so that the queries and the keys broadcast to a tile."""

    positions: jax.Array
    segment_ids: jax.Array
    draws: tuple[jax.Array, ...]  # for dropout: a query's multiplier and offset, or a key's number


class Softmax(NamedTuple):
    """An online softmax over the tiles seen so far. The last two are columns."""

    weighted_values: jax.Array
    maximum: jax.Array
    total: jax.Array

    @staticmethod
    def start(queries: int, size: int) -> "Softmax":
        column = jnp.zeros((queries, 1), jnp.float32)
        return Softmax(jnp.zeros((queries, size), jnp.float32), column + FORBIDDEN, column)

    def add(self, options: Options, tile: "Tile", values: jax.Array) -> "Softmax":
        # A query that has seen no key yet gathers nonsense, which `decay` wipes out at its first real key.
        maximum = jnp.maximum(self.maximum, tile.products.max(axis=1, keepdims=True) * options.log2_scale)
        weights, decay = tile.weights(options, maximum), options.exp2(self.maximum - maximum)
        weighted_values = decay * self.weighted_values + dot(tile.drop(weights).astype(values.dtype), values)
        return Softmax(weighted_values, maximum, decay * self.total + weights.sum(axis=1, keepdims=True))

    def result(self, options: Options) -> tuple[jax.Array, jax.Array]:
        """Return the context and the log-sum-exp."""
        context = self.weighted_values * (1 / (self.total * options.kept_share))
        return context, self.maximum + jnp.log(self.total) * math.log2(math.e)


def dot(left: jax.Array, right: jax.Array, transpose_right: bool = False) -> jax.Array:
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    axes = (((1,), (1 if transpose_right else 0,)), ((), ()))
    return jax.lax.dot_general(left, right, axes, precision, preferred_element_type=jnp.float32)


class Tile(NamedTuple):
    """The products of some queries and keys, with the forbidden ones masked, and which weights dropout keeps."""

    products: jax.Array
    kept: jax.Array | None

    def weights(self, options: Options, log_sum: jax.Array) -> jax.Array:
        return options.exp2(self.products * options.log2_scale - log_sum)

    def drop(self, values: jax.Array) -> jax.Array:
        return values if self.kept is None else jnp.where(self.kept, values, 0.0)

    def gradients(
        self, options: Options, log_sum: jax.Array, weight_gradients: jax.Array, mean_gradient: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return the weights after dropout and the products' gradient, each without its constant factor.

        `mean_gradient` is a query's context times the context's gradient, times `options.kept_share`. What is summed
        from the two results goes through `value_gradient` and `query_or_key_gradient`.
        """
        weights = self.weights(options, log_sum)
        return self.drop(weights), weights * (self.drop(weight_gradients) - mean_gradient)


def tile(options: Options, products: jax.Array, queries: TokenBlock, keys: TokenBlock) -> Tile:
    allowed = queries.segment_ids == keys.segment_ids
    if options.window:
        allowed &= jnp.abs(queries.positions - keys.positions) <= options.window // 2
    if options.causal:
        allowed &= queries.positions >= keys.positions
    products = jnp.where(allowed, products, FORBIDDEN)
    if not options.dropout_rate:
        return Tile(products, None)
    (multipliers, offsets), (numbers,) = queries.draws, keys.draws
    return Tile(products, attention_dropout.is_kept(multipliers, offsets, numbers, options.dropout_rate))


def value_gradient(options: Options, total: jax.Array) -> jax.Array:
    return total * (1 / options.kept_share)


def query_or_key_gradient(options: Options, total: jax.Array) -> jax.Array:
    return total * (options.scale / options.kept_share)
