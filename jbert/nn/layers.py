"""Dense layers, embedding tables and norms. Activations are in the compute type, and sums in float32."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.config import Compute
from jbert.config.families import BertArchitecture
from jbert.config.values import Precision
from jbert.nn import bfloat16
from jbert.sharding import by_rows, whole
from jbert.types import Array

_TILE = 128  # accelerators multiply matrices in tiles of this side


def dtype_of(precision: Precision) -> Any:
    return jnp.bfloat16 if precision == "bfloat16" else jnp.float32


def _precision(dtype: str) -> jax.lax.Precision | None:
    # Accelerators would otherwise round the inputs of a float32 product to fewer bits.
    return jax.lax.Precision.HIGHEST if dtype == "float32" else None


def affine(
    precision: Precision, inputs: jax.Array, kernel: jax.Array, bias: jax.Array | None, result: Precision
) -> jax.Array:
    """Return `inputs @ kernel + bias`, with the inputs in one type and the result in another."""
    # With more than two axes, XLA computes the kernel's gradient transposed, and turning it back is slow.
    flat = inputs.reshape(-1, inputs.shape[-1]).astype(dtype_of(precision))
    if precision == "bfloat16":
        outputs = bfloat16.affine(flat, kernel, bias, dtype_of(result))
    else:
        outputs = jnp.dot(flat, kernel, precision=_precision(precision))
        outputs = outputs if bias is None else outputs + bias
    return outputs.reshape(*inputs.shape[:-1], kernel.shape[1])


def product(precision: Precision, equation: str, left: Array, right: Array) -> jax.Array:
    """Compute an einsum with inputs in the compute type and a float32 result."""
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
    """An embedding table that is read as `padded`, with rows of zeros up to a multiple. Those are not parameters."""

    multiple: int = 1

    def setup(self) -> None:
        super().setup()
        # All readers share one padded copy, so that their gradients are added before they travel between devices.
        self.padded = jnp.pad(self.embedding, [(0, -self.num_embeddings % self.multiple), (0, 0)])

    def __call__(self, inputs: Array) -> jax.Array:
        return by_rows(jnp.take(whole(self.padded), inputs, axis=0))


def vocabulary_logits(
    precision: Precision, hidden: jax.Array, table: jax.Array, bias: jax.Array | None, vocab_size: int
) -> jax.Array:
    """Return `hidden @ table.T + bias` in float32, without the logits of the table's padding."""
    bias = None if bias is None else jnp.pad(bias, (0, len(table) - vocab_size))
    if hidden.shape[:2] == (1, 1):  # one text's next token, for which a CPU reads the table faster this way round
        logits = product(precision, "vh,h->v", table, hidden[0, 0])[None, None]
        logits = logits if bias is None else logits + bias
    else:
        logits = affine(precision, hidden, table.T, bias, "float32")
    return logits[..., :vocab_size]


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


class ModelPart(nn.Module):
    """A module that makes BERT's dense layers, norms and embedding tables, in the precision of `compute`."""

    architecture: BertArchitecture
    compute: Compute

    @nn.nowrap
    def make_dense(self, features: int, name: str) -> Dense:
        return Dense(self.compute.precision, features, True, self.architecture.init_std, name=name)

    @nn.nowrap
    def make_norm(self, name: str) -> nn.Module:
        return layer_norm(self.compute.precision, self.architecture.norm_epsilon, True, name)

    @nn.nowrap
    def make_table(self, size: int, name: str, pad: bool = False, features: int | None = None) -> Table:
        init = nn.initializers.truncated_normal(self.architecture.init_std)
        # In bfloat16 the head copies the table anyway, to round it, so padding it costs nothing.
        multiple = _TILE if pad and self.compute.precision == "bfloat16" else 1
        return Table(size, features or self.architecture.hidden, embedding_init=init, multiple=multiple, name=name)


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
    """Return the states, [B, T, H], at these positions, [B, T]. None stands for every position."""
    return hidden if positions is None else jnp.take_along_axis(hidden, positions[..., None], axis=1)
