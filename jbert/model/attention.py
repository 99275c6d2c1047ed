"""Multi-head self-attention within each packed example."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.config import ModelConfig
from jbert.model.dropout import dropout
from jbert.model.layers import dense, product
from jbert.types import Array


class AttentionMask(NamedTuple):
    """Who may attend to whom, described rather than drawn, so that a kernel can build just what it needs."""

    segment_ids: Array  # [B, L]

    def dense(self) -> Array:
        # Padding attends to padding, so that no softmax is left empty.
        return self.segment_ids[:, None, :, None] == self.segment_ids[:, None, None, :]


class SelfAttention(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, hidden: jax.Array, mask: AttentionMask, dropout_key: jax.Array | None) -> jax.Array:
        config = self.config
        query, key, value = (
            dense(config, config.hidden, name)(hidden).reshape(*hidden.shape[:2], config.heads, -1)
            for name in ("query", "key", "value")
        )
        scores = product(config, "bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(mask.dense(), scores, jnp.finfo(jnp.float32).min))
        weights = dropout(weights, config.attention_dropout, dropout_key)
        context = product(config, "bhqk,bkhd->bqhd", weights, value)
        return dense(config, config.hidden, "output")(context.reshape(hidden.shape))
