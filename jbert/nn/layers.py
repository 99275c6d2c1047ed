"""Building blocks that share one policy: activations in the compute type; statistics and sums in float32."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.config import Architecture, Compute
from jbert.config.values import Biased, Precision
from jbert.nn import bfloat16
from jbert.nn.norms import layer_norm
from jbert.types import Array


def dtype_of(precision: Precision) -> Any:
    return jnp.bfloat16 if precision == "bfloat16" else jnp.float32


def _precision(dtype: str) -> jax.lax.Precision | None:
    # Accelerators would otherwise round the inputs of a float32 product to fewer bits.
    return jax.lax.Precision.HIGHEST if dtype == "float32" else None


def affine(
    precision: Precision, inputs: jax.Array, kernel: jax.Array, bias: jax.Array | None, result: Precision
) -> jax.Array:
    """`inputs @ kernel + bias`, with the inputs in one type and the result in another."""
    # With more than two axes, XLA computes the kernel's gradient transposed, and turning it back is slow.
    flat = inputs.reshape(-1, inputs.shape[-1]).astype(dtype_of(precision))
    if precision == "bfloat16":
        outputs = bfloat16.affine(flat, kernel, bias, dtype_of(result))
    else:
        outputs = jnp.dot(flat, kernel, precision=_precision(precision))
        outputs = outputs if bias is None else outputs + bias
    return outputs.reshape(*inputs.shape[:-1], kernel.shape[1])


def product(precision: Precision, equation: str, left: Array, right: Array) -> jax.Array:
    """An einsum with inputs in the compute type and a float32 result."""
    left, right = left.astype(dtype_of(precision)), right.astype(dtype_of(precision))
    return jnp.einsum(equation, left, right, precision=_precision(precision), preferred_element_type=jnp.float32)


class Dense(nn.Module):
    """A linear layer with float32 parameters, and inputs and outputs in the compute type."""

    precision: Precision
    features: int
    use_bias: bool
    init_std: float

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        shape = (inputs.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.truncated_normal(self.init_std), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32) if self.use_bias else None
        return affine(self.precision, inputs, kernel, bias, self.precision)


class Table(nn.Embed):
    """An embedding table that is read as `padded`, with rows of zeros up to a multiple. Those are no parameters."""

    multiple: int = 1

    def setup(self) -> None:
        super().setup()
        # All readers share one padded copy, so that their gradients are added before they travel between devices.
        self.padded = jnp.pad(self.embedding, [(0, -self.num_embeddings % self.multiple), (0, 0)])


class ModelPart(nn.Module):
    """A module that makes its dense layers, norms and embedding tables as the architecture says."""

    architecture: Architecture
    compute: Compute

    @nn.nowrap
    def make_dense(self, features: int, name: str, part: Biased | None = None, ends_branch: bool = False) -> Dense:
        architecture, init_std = self.architecture, self.architecture.init_std
        if ends_branch and architecture.norm_first:
            # Nothing normalises a pre-norm model's running sum, so each branch starts by adding only its share to it.
            init_std *= (2 * architecture.layers) ** -0.5
        return Dense(self.compute.precision, features, part is None or part in architecture.biases, init_std, name=name)

    @nn.nowrap
    def make_norm(self, name: str) -> nn.Module:
        if self.architecture.rms_norm:
            return nn.RMSNorm(self.architecture.norm_epsilon, dtype_of(self.compute.precision), name=name)
        has_bias = "norm" in self.architecture.biases
        return layer_norm(self.compute.precision, self.architecture.norm_epsilon, has_bias, name)

    @nn.nowrap
    def make_table(self, size: int, multiple: int = 1) -> Table:
        init = nn.initializers.truncated_normal(self.architecture.init_std)
        features = self.architecture.embedding_size or self.architecture.hidden
        return Table(size, features, embedding_init=init, multiple=multiple)


_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda values: 0.5 * values * (1 + jax.lax.erf(values * 2**-0.5)),  # exact, as published
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


def activate(name: str, values: jax.Array) -> jax.Array:
    function = _ACTIVATIONS[name]
    return bfloat16.elementwise(function, values) if values.dtype == jnp.bfloat16 else function(values)


def gather(hidden: jax.Array, positions: Array | None) -> jax.Array:
    """[B, L, H] and [B, T] to [B, T, H]. None stands for every position."""
    return hidden if positions is None else jnp.take_along_axis(hidden, positions[..., None], axis=1)
