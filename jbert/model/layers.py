"""Building blocks that share one policy: activations in the compute type; statistics and sums in float32."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.config import ModelConfig
from jbert.config.sections import Biased
from jbert.model import bfloat16
from jbert.types import Array


def compute_type(config: ModelConfig) -> jnp.dtype:
    return jnp.dtype(config.precision or jnp.float32)


def _precision(config: ModelConfig) -> jax.lax.Precision | None:
    # Accelerators would otherwise round the inputs of a float32 product to fewer bits.
    return jax.lax.Precision.HIGHEST if compute_type(config) == jnp.float32 else None


class Dense(nn.Module):
    """A linear layer with float32 parameters, and inputs and outputs in the compute type."""

    config: ModelConfig
    features: int
    use_bias: bool
    init_std: float

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        shape = (inputs.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.truncated_normal(self.init_std), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32) if self.use_bias else None
        return affine(self.config, inputs, kernel, bias, compute_type(self.config))


def dense(
    config: ModelConfig, features: int, name: str, part: Biased | None = None, ends_branch: bool = False
) -> Dense:
    # Nothing normalises a pre-norm model's running sum, so each branch starts by adding only its share to it.
    spread = config.init_std * (2 * config.layers) ** (-0.5 if ends_branch and config.norm_first else 0)
    return Dense(config, features, part is None or part in config.biases, spread, name=name)


def affine(
    config: ModelConfig, inputs: jax.Array, kernel: jax.Array, bias: jax.Array | None, dtype: jnp.dtype
) -> jax.Array:
    """`inputs @ kernel + bias` in the compute type, with the result in `dtype`."""
    # With more than two axes, XLA computes the kernel's gradient transposed, and turning it back is slow.
    flat = inputs.reshape(-1, inputs.shape[-1]).astype(compute_type(config))
    if flat.dtype == jnp.bfloat16:
        outputs = bfloat16.affine(flat, kernel, bias, dtype)
    else:
        outputs = jnp.dot(flat, kernel, precision=_precision(config))
        outputs = outputs if bias is None else outputs + bias
    return outputs.reshape(*inputs.shape[:-1], kernel.shape[1])


def table(config: ModelConfig, size: int, name: str | None = None) -> nn.Embed:
    start = nn.initializers.truncated_normal(config.init_std)
    return nn.Embed(size, config.embedding_size or config.hidden, embedding_init=start, name=name)


class _Bfloat16LayerNorm(nn.Module):
    epsilon: float
    use_bias: bool

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, inputs.shape[-1:], jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, inputs.shape[-1:], jnp.float32) if self.use_bias else None
        return bfloat16.layer_norm(inputs, scale, bias, self.epsilon)


def norm(config: ModelConfig, name: str) -> nn.Module:
    has_bias = "norm" in config.biases
    if compute_type(config) == jnp.bfloat16:
        return _Bfloat16LayerNorm(config.norm_epsilon, has_bias, name=name)
    return nn.LayerNorm(config.norm_epsilon, dtype=jnp.float32, use_bias=has_bias, use_fast_variance=False, name=name)


def product(config: ModelConfig, equation: str, left: Array, right: Array) -> jax.Array:
    """An einsum with inputs in the compute type and a float32 result."""
    left, right = left.astype(compute_type(config)), right.astype(compute_type(config))
    return jnp.einsum(equation, left, right, precision=_precision(config), preferred_element_type=jnp.float32)


_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda values: 0.5 * values * (1 + jax.lax.erf(values * 2**-0.5)),  # exact, as published
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
}


def activate(name: str, values: jax.Array) -> jax.Array:
    function = _ACTIVATIONS[name]
    return bfloat16.elementwise(function, values) if values.dtype == jnp.bfloat16 else function(values)


def gather(hidden: jax.Array, positions: Array | None) -> jax.Array:
    """[B, L, H] and [B, T] to [B, T, H]. None stands for every position."""
    return hidden if positions is None else jnp.take_along_axis(hidden, positions[..., None], axis=1)
