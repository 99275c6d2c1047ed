"""The dropout mask of attention's weights, which plain attention and both Pallas kernels share.

A hash for each weight would cost more than the rest of a kernel's inner loop. So only the tokens are hashed: in each
head, a query draws an odd multiplier and an offset, and a key draws a number. A weight is kept if
`multiplier * number + offset`, in 32 bits, passes a threshold.
"""

import jax
import jax.numpy as jnp

from jbert.nn.dropout import apply_mask, random_bits, row_seeds
from jbert.types import Array, DropoutKey

Seeds = tuple[jax.Array, jax.Array]

_COUNTERS_PER_HEAD = 2**22  # a token takes three


def drop_weights(
    weights: jax.Array, rate: float, key: DropoutKey | None, heads: Array, queries: Array, keys: Array
) -> jax.Array:
    """Apply dropout to attention weights whose first axis is the rows, in any layout.

    `heads`, `queries` and `keys` broadcast to the weights, and give each one's head and its two places in the row.
    """
    if key is None or rate == 0:
        return weights
    seeds = head_seeds(row_seeds(key, len(weights)).reshape(2, -1, *[1] * (weights.ndim - 1)), heads)
    # The barrier stops XLA from hashing both tokens again for each weight.
    (multipliers, offsets), numbers = jax.lax.optimization_barrier(
        (query_draws(seeds, queries), key_draws(seeds, keys))
    )
    return apply_mask(weights, is_kept(multipliers, offsets, numbers, rate), rate)


def head_seeds(seeds: jax.Array, heads: Array) -> Seeds:
    """Turn the rows' two seeds into those of each of their heads."""
    return seeds[0] + jnp.asarray(heads, jnp.uint32) * _COUNTERS_PER_HEAD, seeds[1]


def query_draws(seeds: Seeds, places: Array) -> tuple[jax.Array, jax.Array]:
    """Return the multipliers and the offsets of the queries at these places."""
    return _draw(seeds, 3 * places) | 1, _draw(seeds, 3 * places + 1)


def key_draws(seeds: Seeds, places: Array) -> jax.Array:
    """Return the numbers of the keys at these places."""
    return _draw(seeds, 3 * places + 2)


def is_kept(multipliers: jax.Array, offsets: jax.Array, numbers: jax.Array, rate: float) -> jax.Array:
    """Return the mask. It costs a multiply-add and a comparison for each weight."""
    return multipliers * numbers + offsets >= int(rate * 2**32) - 2**31


def _draw(seeds: Seeds, counters: Array) -> jax.Array:
    """Hash the counters to int32. The seeds are broadcast as int32 too, which is all that a TPU kernel can do."""
    first, second = (seed.astype(jnp.int32) for seed in seeds)
    seeded = first + counters
    second = jnp.broadcast_to(second, seeded.shape)
    return random_bits(seeded.astype(jnp.uint32), second.astype(jnp.uint32)).astype(jnp.int32)
