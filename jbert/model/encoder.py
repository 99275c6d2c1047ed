"""The Transformer encoder."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.config import ModelConfig
from jbert.model import kernels
from jbert.model.attention import SelfAttention
from jbert.model.dropout import dropout, split_key
from jbert.model.embeddings import Embeddings
from jbert.model.heads import Pooler
from jbert.model.layers import activate, dense, gather, norm
from jbert.model.masks import AttentionMask
from jbert.sharding import by_rows
from jbert.types import Array, Batch, DropoutKey, Encoding, Params

_REMAT_POLICIES = {
    "attention": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable, kernels.save_residuals
    ),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class LayerOutput(NamedTuple):
    hidden: jax.Array
    attention: jax.Array | None


LayerInputs = tuple[Params, DropoutKey | None]  # a layer's parameters, and its key for dropout


class Layer(nn.Module):
    config: ModelConfig
    window: int = 0
    is_input_normed: bool = False  # by the embeddings, so that a pre-norm model's first layer needs no norm of its own
    with_weights: bool = False

    @nn.compact
    def __call__(
        self, hidden: jax.Array, mask: AttentionMask, key: DropoutKey | None, wanted: Array | None = None
    ) -> LayerOutput:
        """Past the attention, positions have no bearing on each other, so only the `wanted` ones are carried on."""
        config = self.config
        weights_key, attention_key, feed_forward_key = split_key(key, 3)
        attention = SelfAttention(config, self.window, self.with_weights, name="attention")
        first, second = norm(config, "attention_norm"), norm(config, "output_norm")

        attended, weights = attention(
            first(hidden) if config.norm_first and not self.is_input_normed else hidden, mask, weights_key, wanted
        )
        hidden = gather(hidden, wanted) + dropout(by_rows(attended), config.dropout, attention_key, wanted)
        hidden = hidden if config.norm_first else first(hidden)
        contracted = self._feed_forward(second(hidden) if config.norm_first else hidden)
        hidden += dropout(by_rows(contracted), config.dropout, feed_forward_key, wanted)
        return LayerOutput(hidden if config.norm_first else second(hidden), weights)

    def _feed_forward(self, hidden: jax.Array) -> jax.Array:
        config = self.config
        expanded = activate(config.activation, dense(config, config.inner_size, "expand", "feed_forward")(hidden))
        if config.gated:
            expanded *= dense(config, config.inner_size, "gate", "feed_forward")(hidden)
        return dense(config, config.hidden, "contract", "feed_forward", ends_branch=True)(expanded)


class LayerStack(nn.Module):
    """Blocks "0", "1", …, each with parameters of its own whether the layers run scanned or unrolled.

    One layout keeps checkpoints portable, and gives LAMB a trust ratio for each layer's tensors.
    """

    config: ModelConfig

    def __call__(
        self,
        hidden: jax.Array,
        mask: AttentionMask,
        key: DropoutKey | None,
        depth: int,
        with_weights: bool,
        wanted: Array | None,
    ) -> tuple[jax.Array, list[LayerOutput]]:
        """The last layer's output, and every layer's. XLA drops the second if nothing uses it."""
        config = self.config
        if self.is_initializing():
            self._create_params(hidden, mask)
            return hidden, [LayerOutput(hidden, None)] * depth
        params: list[Params] = [self.get_variable("params", str(block)) for block in config.blocks[:depth]]
        inputs: list[LayerInputs] = list(zip(params, split_key(key, depth), strict=True))
        kinds = [(window, config.norm_first and n == 0) for n, window in enumerate(config.layer_windows[:depth])]

        @functools.cache
        def function_of(kind: tuple[int, bool], in_scan: bool) -> Callable[..., Any]:
            layer = Layer(config, *kind, with_weights, parent=None)

            def run_layer(
                hidden: jax.Array, params: Params, key: DropoutKey | None, wanted: Array | None = None
            ) -> Any:
                return layer.apply({"params": params}, hidden, mask, key, wanted)

            if config.remat in _REMAT_POLICIES:
                return jax.checkpoint(run_layer, policy=_REMAT_POLICIES[config.remat], prevent_cse=not in_scan)
            return jax.jit(run_layer)  # traced once for all layers of its kind

        def run(
            first: int, in_scan: bool, hidden: jax.Array, inputs: Sequence[LayerInputs]
        ) -> tuple[jax.Array, list[LayerOutput]]:
            outputs = []
            for number, own in enumerate(inputs, first):
                outputs.append(
                    function_of(kinds[number], in_scan)(hidden, *own, wanted if number == depth - 1 else None)
                )
                hidden = outputs[-1].hidden
            return hidden, outputs

        # A scan's body is one turn of the pattern in which the kinds of layer repeat.
        start = int(config.norm_first)
        if not config.scan or start == depth:
            return run(0, False, hidden, inputs)
        period = next(n for n in range(1, depth + 1) if kinds[start + n :] == kinds[start : depth - n])
        turns = [inputs[first : first + period] for first in range(start, depth - period + 1, period)]
        stop = start + period * len(turns)
        hidden, before = run(0, False, hidden, inputs[:start])
        hidden, stacked = jax.lax.scan(functools.partial(run, start, True), hidden, _stack(turns))
        hidden, after = run(stop, False, hidden, inputs[stop:])
        return hidden, [*before, *(output for turn in _unstack(stacked) for output in turn), *after]

    def _create_params(self, hidden: jax.Array, mask: AttentionMask) -> None:
        # Drawing all layers at once keeps the initialiser's compile time flat in the depth.
        layer = Layer(self.config, parent=None)
        keys = jax.random.split(self.make_rng("params"), max(self.config.blocks) + 1)
        blocks = _unstack(jax.vmap(lambda key: layer.init(key, hidden, mask, None)["params"])(keys))
        if self.config.norm_first:
            del blocks[0]["attention_norm"]
        for index, block in enumerate(blocks):
            self.put_variable("params", str(index), block)


def _stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _unstack(tree: Any) -> list[Any]:
    return [jax.tree.map(operator.itemgetter(index), tree) for index in range(len(jax.tree.leaves(tree)[0]))]


class Encoder(nn.Module):
    config: ModelConfig
    vocab_size: int

    def setup(self) -> None:
        self.embeddings = Embeddings(self.config, self.vocab_size)
        self.projection = dense(self.config, self.config.hidden, "projection")
        self.layers = LayerStack(self.config)
        self.norm = norm(self.config, "norm")
        self.pooler = Pooler(self.config)

    def __call__(
        self,
        batch: Batch,
        key: DropoutKey | None = None,
        is_global: Array | None = None,
        *,
        depth: int | None = None,
        all_layers: bool = False,
        with_weights: bool = False,
        wanted: Array | None = None,
    ) -> Encoding:
        """Encode packed rows, through the first `depth` layers. The pooler is left to the heads that need it.

        With `wanted`, [B, T], which needs unrolled layers, the last hidden states are those at these positions.
        """
        config, (embeddings_key, layers_key) = self.config, split_key(key, 2)
        embedded = self.embeddings(batch.ids, batch.type_ids, batch.positions, embeddings_key)
        if config.embedding_size:
            embedded = self.projection(embedded)
        mask, depth = AttentionMask(batch.segment_ids, batch.positions, is_global), depth or config.layers
        hidden, layers = self.layers(embedded, mask, layers_key, depth, with_weights, wanted)
        if config.norm_first and depth == config.layers:
            hidden = self.norm(hidden)
        states = [embedded, *(layer.hidden for layer in layers[:-1]), hidden]
        return Encoding(
            hidden=hidden.astype(jnp.float32),
            layers=jnp.stack(states).astype(jnp.float32) if all_layers else None,
            attention=_stack([layer.attention for layer in layers]) if with_weights else None,
        )
