import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbert.config import Compute
from jbert.models.variant_layer import VariantAttention
from jbert.nn.attention import suits_causal_blocks
from jbert.nn.masks import Mask
from jbert.runs.kernel_trials import attention_error
from tests.support.models import MODEL, assert_trees_close, equations, make_trainer

WINDOW = 10
CONFIG = dataclasses.replace(MODEL, global_tokens=True)


def packed(length, global_share):
    draw = np.random.default_rng(0)
    segments = 1 + np.cumsum(draw.random((2, length)) < 0.03, axis=1)
    segments[0, -7:] = 0
    is_global = (draw.random((2, length)) < [[global_share], [global_share / 4]]) & (segments > 0)
    hidden = draw.standard_normal((2, length, MODEL.hidden), np.float32)
    return hidden, Mask(segments, is_global=is_global if global_share else None, window=WINDOW)


def output_and_gradients(module, hidden, mask, key=None):
    def total(params, hidden):
        output = module.apply(params, hidden, mask, None, key)[0]
        return jnp.sin(output).sum(), output

    params = jax.tree.map(lambda value: 10 * value, jax.jit(module.init)(jax.random.key(0), hidden, mask, None, None))
    return jax.jit(jax.grad(total, (0, 1), has_aux=True)), params


@pytest.mark.parametrize("global_share", [0, 0.6])
def test_blocks_give_what_the_whole_square_does_on_packed_rows_with_the_same_dropout(global_share):
    hidden, mask = packed(103, global_share)
    modules = [
        VariantAttention(dataclasses.replace(CONFIG, attention_dropout=0.3), Compute(), whole)
        for whole in (False, True)
    ]
    runs = [output_and_gradients(module, hidden, mask, jax.random.key(1)) for module in modules]
    blocked, expected = (function(params, hidden) for function, params in runs)
    assert_trees_close(blocked, expected, 2e-4)


@pytest.mark.parametrize("window", [0, 400])
def test_causal_blocks_give_what_the_whole_square_does_with_the_same_dropout(window):
    hidden, mask = packed(300, 0)
    mask = Mask(mask.segment_ids // 4, causal=True, window=window)
    assert suits_causal_blocks(mask)
    model = dataclasses.replace(MODEL, attention_dropout=0.3)
    modules = [VariantAttention(model, Compute(), whole) for whole in (False, True)]
    runs = [output_and_gradients(module, hidden, mask, jax.random.key(1)) for module in modules]
    assert_trees_close(*(function(params, hidden) for function, params in runs), 2e-4)


def test_nothing_grows_faster_than_the_length():
    def largest(length):
        hidden, mask = packed(length, 0.01)
        function, params = output_and_gradients(VariantAttention(CONFIG, Compute()), hidden, mask, jax.random.key(0))
        traced = equations(function.trace(params, hidden).jaxpr.jaxpr)
        return max(value.aval.size for equation in traced for value in equation.outvars)

    assert largest(1024) <= 4.1 * largest(256)


def test_splash_keeps_to_a_window():
    assert attention_error(MODEL, Compute(attention="splash"), make_trainer().mesh, 128, WINDOW) < 1e-5
