"""Multi-head attention within each packed example, by the cheapest way that follows the mask."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jbert.config import Compute
from jbert.config.values import Precision
from jbert.nn import kernels, windows
from jbert.nn.attention_dropout import drop_weights
from jbert.nn.layers import Dense, affine, product
from jbert.nn.masks import Mask, Projections, masked_scores
from jbert.types import DropoutKey

GLOBAL_PREFIX = "global_"  # in the names of the projections that Longformer's global tokens use
_SMALLEST_BLOCK, _MOST_BLOCKS = 128, 8  # for causal attention, where each block is compiled separately


def attend(compute: Compute, inputs: Projections, mask: Mask, rate: float, key: DropoutKey | None) -> jax.Array:
    """Return the context, [B, L, heads, head size], with dropout at `rate` on the weights."""
    if kernels.takes(compute.attention, mask):
        return kernels.attend(compute.attention, inputs, mask, rate, key)
    if windows.saves_work(mask):
        return windows.attend(compute.precision, inputs, mask, rate, key)
    if suits_causal_blocks(mask):
        return _attend_in_causal_blocks(compute.precision, inputs, mask, rate, key)
    return attend_plainly(compute.precision, inputs, mask, rate, key)[0]


def attend_plainly(
    precision: Precision, inputs: Projections, mask: Mask, rate: float, key: DropoutKey | None
) -> tuple[jax.Array, jax.Array]:
    """Return the context, and the full matrix of attention weights, [B, heads, L, L]."""
    scores = masked_scores(precision, "bqhd,bkhd->bhqk", inputs.query, inputs.key, mask.dense(), mask.bias)
    weights = jax.nn.softmax(scores)
    kept = drop_weights(weights, rate, key, *jnp.ix_(*map(jnp.arange, weights.shape[1:])))
    return product(precision, "bhqk,bkhd->bqhd", kept, inputs.value), weights


def suits_causal_blocks(mask: Mask) -> bool:
    length = mask.segment_ids.shape[1]
    return mask.causal and mask.bias is None and isinstance(length, int) and length >= 2 * _SMALLEST_BLOCK


def _attend_in_causal_blocks(
    precision: Precision, inputs: Projections, mask: Mask, rate: float, key: DropoutKey | None
) -> jax.Array:
    """Score each block of queries against only the keys up to its end, which saves nearly half the work."""
    (_, length, heads, _), allowed, contexts = inputs.query.shape, mask.dense(), []
    query, keys, values = (part.swapaxes(1, 2) for part in inputs)
    size = max(_SMALLEST_BLOCK, -(-length // _MOST_BLOCKS))
    for start in range(0, length, size):
        stop = min(start + size, length)
        block, seen = slice(start, stop), slice(stop)
        scores = masked_scores(
            precision, "bhqd,bhkd->bhqk", query[:, :, block], keys[:, :, seen], allowed[:, :, block, seen]
        )
        indices = jnp.ix_(jnp.arange(heads), jnp.arange(start, stop), jnp.arange(stop))
        weights = drop_weights(jax.nn.softmax(scores), rate, key, *indices)
        contexts.append(product(precision, "bhqk,bhkd->bhqd", weights, values[:, :, seen]))
    return jnp.concatenate(contexts, axis=2).swapaxes(1, 2)


def project_to_heads(
    compute: Compute, dense_layers: Sequence[Dense], hidden: jax.Array, heads: int, mask: Mask
) -> Projections:
    """Apply the query, key and value layers and split the heads, in one product if the kernel reads them joined."""
    shape = (*hidden.shape[:2], heads, -1)
    if not kernels.reads_joined_projections(compute.attention, mask) or dense_layers[0].is_initializing():
        return Projections(*(dense(hidden).reshape(shape) for dense in dense_layers))

    def join(*parts: jax.Array) -> jax.Array:
        """Join the parameters head by head, which is how a tensor mesh splits them."""
        leading = parts[0].shape[:-1]
        return jnp.concatenate([part.reshape(*leading, heads, -1) for part in parts], -1).reshape(*leading, -1)

    params = jax.tree.map(join, *(dense.variables["params"] for dense in dense_layers))
    joined = affine(compute.precision, hidden, params["kernel"], params.get("bias"), compute.precision)
    return Projections(*jnp.split(joined.reshape(shape), 3, axis=-1))
