"""Layer normalisation, with its statistics in float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.config.values import Precision
from jbert.nn import bfloat16


def layer_norm(precision: Precision, epsilon: float, use_bias: bool, name: str) -> nn.Module:
    if precision == "bfloat16":
        return _Bfloat16LayerNorm(epsilon, use_bias, name=name)
    return nn.LayerNorm(epsilon, dtype=jnp.float32, use_bias=use_bias, use_fast_variance=False, name=name)


class _Bfloat16LayerNorm(nn.Module):
    epsilon: float
    use_bias: bool

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, inputs.shape[-1:], jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, inputs.shape[-1:], jnp.float32) if self.use_bias else None
        return bfloat16.layer_norm(inputs, scale, bias, self.epsilon)
