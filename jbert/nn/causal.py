"""Causal attention in blocks of queries, each against only the keys up to its end, which saves nearly half the work."""

import jax
import jax.numpy as jnp

from jbert.config.values import Precision
from jbert.nn.attention_dropout import drop_weights
from jbert.nn.layers import product
from jbert.nn.masks import Mask, Projections, masked_scores
from jbert.types import DropoutKey

_SMALLEST_BLOCK, _MOST_BLOCKS = 128, 8  # each block is compiled by itself


def saves_work(mask: Mask) -> bool:
    length = mask.segment_ids.shape[1]
    return mask.causal and mask.bias is None and isinstance(length, int) and length >= 2 * _SMALLEST_BLOCK


def attend(precision: Precision, inputs: Projections, mask: Mask, rate: float, key: DropoutKey | None) -> jax.Array:
    """With the dropout mask of the whole square."""
    (_, length, heads, _), allowed, contexts = inputs.query.shape, mask.dense(), []
    query, keys, values = (part.swapaxes(1, 2) for part in inputs)
    block = max(_SMALLEST_BLOCK, -(-length // _MOST_BLOCKS))
    for start in range(0, length, block):
        stop = min(start + block, length)
        own, seen = slice(start, stop), slice(stop)
        scores = masked_scores(
            precision, "bhqd,bhkd->bhqk", query[:, :, own], keys[:, :, seen], allowed[:, :, own, seen]
        )
        places = jnp.ix_(jnp.arange(heads), jnp.arange(start, stop), jnp.arange(stop))
        weights = drop_weights(jax.nn.softmax(scores), rate, key, *places)
        contexts.append(product(precision, "bhqk,bhkd->bhqd", weights, values[:, :, seen]))
    return jnp.concatenate(contexts, axis=2).swapaxes(1, 2)
