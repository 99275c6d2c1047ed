"""Backward passes for bfloat16 activations.

Left to JAX, the parameters' gradients would be summed over tokens and devices in bfloat16, and float32 copies of the
activations would go through memory. Here every sum is in float32, and every array that is stored is in bfloat16.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def affine(inputs: jax.Array, kernel: jax.Array, bias: jax.Array | None, dtype: jnp.dtype) -> jax.Array:
    """Return `inputs @ kernel + bias` in `dtype`, for bfloat16 inputs, [tokens, features], and float32 parameters."""
    outputs = jnp.dot(inputs, kernel.astype(inputs.dtype), preferred_element_type=dtype)
    return outputs if bias is None else outputs + bias.astype(dtype)


def _affine_backward(_: jnp.dtype, arguments: tuple, gradient: jax.Array) -> tuple[jax.Array | None, ...]:
    inputs, kernel, bias = arguments
    gradient = gradient.astype(inputs.dtype)
    return (
        jnp.einsum("to,io->ti", gradient, kernel.astype(inputs.dtype)),
        jnp.einsum("ti,to->io", inputs, gradient, preferred_element_type=jnp.float32),
        None if bias is None else gradient.sum(axis=0, dtype=jnp.float32),
    )


affine.defvjp(lambda *arguments: (affine.fun(*arguments), arguments[:3]), _affine_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def layer_norm(inputs: jax.Array, scale: jax.Array, bias: jax.Array | None, epsilon: float) -> jax.Array:
    return _layer_norm_forward(inputs, scale, bias, epsilon)[0]


def _layer_norm_forward(inputs: jax.Array, scale: jax.Array, bias: jax.Array | None, epsilon: float) -> tuple:
    exact = inputs.astype(jnp.float32)
    mean = exact.mean(axis=-1, keepdims=True)
    # One pass is enough, as float32 has 16 more bits than the inputs to lose to cancellation.
    variance = jnp.maximum(jnp.square(exact).mean(axis=-1, keepdims=True) - jnp.square(mean), 0)
    inverse_std = jax.lax.rsqrt(variance + epsilon)
    scaled = (exact - mean) * inverse_std * scale
    return (scaled if bias is None else scaled + bias).astype(jnp.bfloat16), (inputs, mean, inverse_std, scale, bias)


def _layer_norm_backward(_: float, residuals: tuple, gradient: jax.Array) -> tuple[jax.Array | None, ...]:
    # The barrier stops XLA from keeping the forward pass's float32 values in place of computing them again.
    inputs, mean, inverse_std, scale, bias = jax.lax.optimization_barrier(residuals)
    normed, gradient = (inputs.astype(jnp.float32) - mean) * inverse_std, gradient.astype(jnp.float32)
    scaled, tokens = gradient * scale, tuple(range(inputs.ndim - 1))
    along = scaled.mean(axis=-1, keepdims=True) + normed * (scaled * normed).mean(axis=-1, keepdims=True)
    return (
        ((scaled - along) * inverse_std).astype(inputs.dtype),
        (gradient * normed).sum(axis=tokens),
        None if bias is None else gradient.sum(axis=tokens),
    )


layer_norm.defvjp(_layer_norm_forward, _layer_norm_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def elementwise(function: Callable[[jax.Array], jax.Array], inputs: jax.Array) -> jax.Array:
    """Apply an activation function in float32."""
    return function(inputs.astype(jnp.float32)).astype(inputs.dtype)


def _elementwise_backward(function: Callable[..., jax.Array], inputs: jax.Array, gradient: jax.Array) -> tuple:
    _, back = jax.vjp(function, jax.lax.optimization_barrier(inputs).astype(jnp.float32))
    return (back(gradient.astype(jnp.float32))[0].astype(inputs.dtype),)


elementwise.defvjp(lambda function, inputs: (elementwise.fun(function, inputs), inputs), _elementwise_backward)
