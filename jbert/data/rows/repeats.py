"""The targets of repeat detection: whether a token occurs anywhere else in its example.

Tasks on pairs of texts depend on finding the words that both texts have. MLM alone teaches that late, and this
task teaches it within a few hundred steps.
"""

import jax
import jax.numpy as jnp

from jbert.tokenizer import Tokenizer
from jbert.types import Tokens

_STRIDE = 4  # Only every fourth position is asked, so that the last layer can still skip most of a row.


def repeat_targets(tokens: Tokens, tokenizer: Tokenizer) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the targets, their weights and their positions, for the tokens as the model sees them after masking."""
    ids, segment_ids = jnp.asarray(tokens.ids), jnp.asarray(tokens.segment_ids)
    asked = slice(_STRIDE - 1, None, _STRIDE)
    is_same = (ids[:, asked, None] == ids[:, None]) & (segment_ids[:, asked, None] == segment_ids[:, None])
    is_repeated = is_same.sum(axis=-1) > 1
    weights = jnp.asarray(tokenizer.is_ordinary)[ids[:, asked]] & (segment_ids[:, asked] > 0)
    positions = jnp.broadcast_to(jnp.arange(ids.shape[1])[asked], weights.shape)
    return is_repeated.astype(jnp.int32), weights, positions
