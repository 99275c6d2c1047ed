"""What sits on top of the encoder. Every head returns float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.config import ModelConfig
from jbert.model.layers import activate, affine, dense, norm, table


class Pooler(nn.Module):
    """What the heads that judge a whole example start with. Under `head_block`, it has a norm and serves every head."""

    config: ModelConfig

    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        config = self.config
        hidden = activate(
            config.pooler_activation, dense(config, config.hidden, "dense", "head")(hidden).astype(jnp.float32)
        )
        return norm(config, "norm")(hidden).astype(jnp.float32) if config.head_block else hidden


class MaskedTokenHead(nn.Module):
    """Scores the vocabulary with the matrix that embeds it, unless it has its own."""

    config: ModelConfig

    @nn.compact
    def __call__(self, hidden: jax.Array, token_embeddings: jax.Array) -> jax.Array:
        config = self.config
        if not config.head_block:
            hidden = dense(config, token_embeddings.shape[1], "dense", "head")(hidden)
            hidden = norm(config, "norm")(activate(config.mlm_activation or config.activation, hidden))
        if not config.tie_embeddings:
            token_embeddings = table(config, len(token_embeddings), "decoder").embedding
        has_bias = "vocabulary" in config.biases
        bias = self.param("bias", nn.initializers.zeros, token_embeddings.shape[:1]) if has_bias else None
        return affine(config, hidden, token_embeddings.T, bias, jnp.dtype(jnp.float32))


class ClassHead(nn.Module):
    config: ModelConfig
    classes: int

    @nn.compact
    def __call__(self, pooled: jax.Array) -> jax.Array:
        return dense(self.config, self.classes, "dense")(pooled).astype(jnp.float32)


class ReplacedTokenHead(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        hidden = activate(self.config.activation, dense(self.config, self.config.hidden, "hidden")(hidden))
        return dense(self.config, 1, "dense")(hidden).astype(jnp.float32)


class LayerMix(nn.Module):
    """A learnt, weighted mean of some layers."""

    layers: tuple[int, ...]

    @nn.compact
    def __call__(self, every_layer: jax.Array) -> jax.Array:
        shares = jax.nn.softmax(self.param("logits", nn.initializers.zeros, (len(self.layers),)))
        return jnp.asarray(sum(share * every_layer[layer] for share, layer in zip(shares, self.layers, strict=True)))
