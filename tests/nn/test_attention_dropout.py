"""The statistics of attention's dropout mask, beside those of a mask that NumPy's generator draws."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbert.nn import attention_dropout
from jbert.nn.dropout import draw_ahead, fold_in, row_seeds
from jbert.types import MicroBatchKey

ROWS, HEADS, LENGTH = 16, 4, 256
SHAPE = (ROWS, HEADS, LENGTH, LENGTH)


def dropped_weights(rate, seed=0):
    places = jnp.ix_(*map(jnp.arange, SHAPE[1:]))
    draw = jax.jit(lambda: attention_dropout.drop_weights(jnp.ones(SHAPE), rate, jax.random.key(seed), *places))
    return np.asarray(draw())


def statistics(dropped, rate):
    """For each head of each row. In a truly random mask, each statistic has a mean of 0."""
    noise = (dropped.astype(np.float32) - rate) / np.float32(rate * (1 - rate)) ** 0.5

    def mean(values):
        return values.reshape(ROWS * HEADS, -1).mean(axis=1, dtype=np.float64)

    def spread_of_correlations(lines):
        correlations = lines @ lines.swapaxes(2, 3) * (1 - np.eye(LENGTH, dtype=np.float32))
        return mean(correlations**2) / (LENGTH - 1) - 1

    right, below, diagonal = (np.roll(noise, 1, axes) for axes in (3, 2, (2, 3)))
    return {
        "rate": mean(noise),
        "next key": mean(noise * right),
        "next query": mean(noise * below),
        "diagonal": mean(noise * diagonal),
        "transposed": mean(np.triu(noise * noise.swapaxes(2, 3), 1)),
        "next head": mean(noise * np.roll(noise, 1, 1)),
        "next row": mean(noise * np.roll(noise, 1, 0)),
        "a query's count": mean(noise.sum(3) ** 2) / LENGTH - 1,
        "a key's count": mean(noise.sum(2) ** 2) / LENGTH - 1,
        "rectangle": mean(noise * right * below * diagonal),
        "pairs of queries": spread_of_correlations(noise),
        "pairs of keys": spread_of_correlations(noise.swapaxes(2, 3)),
    }


def failed_statistics(dropped, rate):
    """Those that are over four standard errors from 0."""
    random = statistics(np.random.default_rng(0).random(SHAPE, np.float32) < rate, rate)
    errors = {name: values.std() / len(values) ** 0.5 for name, values in random.items()}
    return [name for name, values in statistics(dropped, rate).items() if abs(values.mean()) > 4 * errors[name]]


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_the_mask_passes_twelve_tests_of_randomness_and_keeps_the_mean(rate):
    weights = dropped_weights(rate)
    assert failed_statistics(weights == 0, rate) == []
    assert weights.mean(dtype=np.float64) == pytest.approx(1, abs=2e-3)
    assert abs(np.corrcoef(weights.ravel(), dropped_weights(rate, seed=1).ravel())[0, 1]) < 2e-3


def test_those_tests_catch_a_mask_without_the_multiplier(monkeypatch):
    def exclusive_or(_, offsets, numbers, rate):
        return offsets ^ numbers >= int(rate * 2**32) - 2**31

    monkeypatch.setattr(attention_dropout, "is_kept", exclusive_or)
    assert "pairs of queries" in failed_statistics(dropped_weights(0.1) == 0, 0.1)


@pytest.mark.parametrize("key", [jax.random.key(3), MicroBatchKey(jax.random.key(3), 1, 2)], ids=["whole", "micro"])
def test_seeds_that_are_drawn_ahead_are_those_that_each_layer_would_draw(key):
    ahead = draw_ahead(key, (3, 2), rows=4)
    for layer, site in [(0, 1), (2, 0)]:
        actual, expected = (row_seeds(fold_in(fold_in(root, layer), site), 4) for root in (ahead, key))
        np.testing.assert_array_equal(actual, expected)
