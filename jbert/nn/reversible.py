"""Reversible layers: the backward pass rebuilds each layer's inputs from its outputs, and so stores no activations.

A layer takes two streams to `first + attend(second)` and `second + feed_forward(that)`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import optax

from jbert.types import Params

Streams = tuple[jax.Array, jax.Array]


class LayerKind(NamedTuple):
    """A layer's two branches. Each takes its parameters, a stream, that layer's inputs and those that all share."""

    # Attention also takes and returns its discrete choices. The backward pass replays them, as rounding could differ.
    attend: Callable[[Params, jax.Array, Any, Any, jax.Array | None], tuple[jax.Array, jax.Array]]
    feed_forward: Callable[[Params, jax.Array, Any, Any], jax.Array]


class Layers(NamedTuple):
    """The layers' inputs that have no gradient."""

    kinds: jax.Array  # each layer's index among the kinds
    per_layer: Any  # stacked along a first axis
    shared: Any


def run_layers(
    kinds: Sequence[LayerKind], params: Params, layers: Layers, streams: Streams
) -> tuple[Streams, tuple[Streams, jax.Array]]:
    """Return the last streams, and each layer's streams and choices. `params` are stacked."""

    def forward(kind: LayerKind, params: Params, inputs: Any, streams: Streams) -> tuple[Streams, jax.Array]:
        attended, choices = kind.attend(params, streams[1], inputs, layers.shared, None)
        first = streams[0] + attended
        return (first, streams[1] + kind.feed_forward(params, first, inputs, layers.shared)), choices

    def step(streams: Streams, layer: tuple[jax.Array, Params, Any]) -> tuple[Streams, tuple[Streams, jax.Array]]:
        index, *inputs = layer
        streams, choices = jax.lax.switch(index, [functools.partial(forward, kind) for kind in kinds], *inputs, streams)
        return streams, (streams, choices)

    return jax.lax.scan(step, streams, (layers.kinds, params, layers.per_layer))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_reversibly(kinds: tuple[LayerKind, ...], params: Params, layers: Layers, streams: Streams) -> Streams:
    return run_layers(kinds, params, layers, streams)[0]


def _forward(kinds: tuple[LayerKind, ...], params: Params, layers: Layers, streams: Streams) -> tuple[Streams, Any]:
    last, (_, choices) = run_layers(kinds, params, layers, streams)
    return last, (params, layers, last, choices)


def _backward(kinds: tuple[LayerKind, ...], kept: Any, gradients: Streams) -> tuple[Params, None, Streams]:
    params, layers, last, choices = kept

    def backward(kind: LayerKind, params: Params, inputs: Any, choices: jax.Array, state: Any) -> Any:
        (first, second), (of_first, of_second) = state
        fed, pull_back = jax.vjp(
            lambda params, stream: kind.feed_forward(params, stream, inputs, layers.shared), params, first
        )
        of_feed_forward, change = pull_back(of_second)
        second, of_first = second - fed, of_first + change
        attended, pull_back = jax.vjp(
            lambda params, stream: kind.attend(params, stream, inputs, layers.shared, choices)[0], params, second
        )
        of_attention, change = pull_back(of_first)
        state = (first - attended, second), (of_first, of_second + change)
        return state, optax.tree.add(of_feed_forward, of_attention)

    def step(state: Any, layer: tuple[jax.Array, Params, Any, jax.Array]) -> Any:
        index, *inputs = layer
        return jax.lax.switch(index, [functools.partial(backward, kind) for kind in kinds], *inputs, state)

    # A loop, since XLA may rebuild all of an unrolled stack's activations at once.
    stacked = (layers.kinds, params, layers.per_layer, choices)
    (_, of_streams), of_params = jax.lax.scan(step, (last, gradients), stacked, reverse=True)
    return of_params, None, of_streams


run_reversibly.defvjp(_forward, _backward)
