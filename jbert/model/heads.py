"""What sits on top of the encoder. Every head returns float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.config import ModelConfig
from jbert.model.layers import dense, gelu, norm, product


class Pooler(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, first_tokens: jax.Array) -> jax.Array:
        return jnp.tanh(dense(self.config, self.config.hidden, "dense")(first_tokens).astype(jnp.float32))


class MaskedTokenHead(nn.Module):
    """Scores the vocabulary with the matrix that embeds it."""

    config: ModelConfig

    @nn.compact
    def __call__(self, hidden: jax.Array, token_embeddings: jax.Array) -> jax.Array:
        config = self.config
        hidden = norm(config, "norm")(gelu(dense(config, config.hidden, "dense")(hidden)))
        bias = self.param("bias", nn.initializers.zeros, token_embeddings.shape[:1])
        return product(config, "...h,vh->...v", hidden, token_embeddings) + bias


class ClassHead(nn.Module):
    config: ModelConfig
    classes: int

    @nn.compact
    def __call__(self, pooled: jax.Array) -> jax.Array:
        return dense(self.config, self.classes, "dense")(pooled).astype(jnp.float32)
