"""The hand-written backward passes, against JAX's in float32 on the same rounded inputs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbert.nn import bfloat16
from jbert.nn.dropout import dropout

TOKENS = 4096


def rounded(*shape, mean=0):
    return (mean + jax.random.normal(jax.random.key(sum(shape) + mean), shape)).astype(jnp.bfloat16)


def layer_norm(inputs, scale, bias):
    return nn.LayerNorm(1e-12, use_fast_variance=False).apply({"params": dict(scale=scale, bias=bias)}, inputs)


@pytest.mark.parametrize(
    ("function", "reference", "shapes"),
    [
        (lambda *arguments: bfloat16.affine(*arguments, jnp.bfloat16), lambda x, w, b: x @ w + b, [(32, 32), (32,)]),
        (lambda *arguments: bfloat16.layer_norm(*arguments, 1e-12), layer_norm, [(32,), (32,)]),
        (lambda inputs: bfloat16.elementwise(jax.nn.gelu, inputs), jax.nn.gelu, []),
    ],
    ids=["affine", "layer_norm", "elementwise"],
)
def test_activations_are_rounded_once_and_the_parameters_gradients_not_at_all(function, reference, shapes):
    inputs, gradient = rounded(TOKENS, 32, mean=2), rounded(TOKENS, 32, mean=1)
    params = [rounded(*shape).astype(np.float32) for shape in shapes]
    outputs, back = jax.vjp(function, inputs, *params)
    expected, expected_back = jax.vjp(reference, inputs.astype(np.float32), *params)
    results = zip((outputs, *back(gradient)), (expected, *expected_back(gradient.astype(np.float32))), strict=True)
    for number, (result, exact) in enumerate(results):
        assert result.dtype == (jnp.bfloat16 if number < 2 else jnp.float32)
        assert np.abs(result - exact).max() <= (2**-7 if number < 2 else 1e-5) * np.abs(exact).max()


def test_dropout_is_unbiased():
    values = 1 + abs(rounded(64, 64, 256))
    dropped = np.asarray(dropout(values, 0.1, jax.random.key(0)), np.float64)
    assert (dropped / np.asarray(values, np.float64))[dropped != 0].mean() == pytest.approx(1 / 0.9, rel=2e-4)
