"""One Transformer block: attention, perhaps to a source too, then a feed-forward network; each added and normed."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.nn.attention import CrossAttention, SelfAttention, Source
from jbert.nn.cache import Cache
from jbert.nn.dropout import dropout, split_key
from jbert.nn.kernels.add_norm import add_and_norm
from jbert.nn.layers import ModelPart, activate, gather
from jbert.nn.masks import Mask
from jbert.sharding import by_rows
from jbert.types import Array, DropoutKey, Params

DROPOUT_SITES = 5  # the keys that a block derives from its own


class BlockOutput(NamedTuple):
    """A block's hidden states; its attention weights if they were asked for; and its cache, if it was given one."""

    hidden: jax.Array
    attention: jax.Array | None
    cache: Cache | None = None


class Block(ModelPart):
    """Post-norm as in BERT, or pre-norm under `norm_first`."""

    is_input_normed: bool = False  # by the embeddings, so that a pre-norm model's first block needs no norm of its own
    with_weights: bool = False

    @nn.compact
    def __call__(
        self,
        hidden: jax.Array,
        mask: Mask,
        positions: Array,
        key: DropoutKey | None,
        wanted: Array | None = None,
        cache: Cache | None = None,
        source: Source | None = None,
    ) -> BlockOutput:
        """After attention, positions have no bearing on each other, so only the `wanted` ones are carried on."""
        architecture, compute = self.architecture, self.compute
        weights_key, attention_key, feed_forward_key, cross_weights_key, cross_key = split_key(key, DROPOUT_SITES)
        attention_norm, output_norm = self.make_norm("attention_norm"), self.make_norm("output_norm")

        attention = SelfAttention(architecture, compute, self.with_weights, name="attention")
        inputs = attention_norm(hidden) if architecture.norm_first and not self.is_input_normed else hidden
        attended, weights, cache = attention(inputs, mask, positions, weights_key, wanted, cache)
        hidden = self.add_branch(gather(hidden, wanted), attended, attention_norm, attention_key, wanted)

        if architecture.causal and architecture.decoder_layers:
            cross_norm, segment_ids = self.make_norm("cross_attention_norm"), mask.segment_ids
            segment_ids = segment_ids if wanted is None else jnp.take_along_axis(segment_ids, wanted, axis=1)
            cross_attention = CrossAttention(architecture, compute, name="cross_attention")
            inputs = cross_norm(hidden) if architecture.norm_first else hidden
            attended, cache = cross_attention(inputs, segment_ids, source, cross_weights_key, cache)
            hidden = self.add_branch(hidden, attended, cross_norm, cross_key, wanted)

        inputs = output_norm(hidden) if architecture.norm_first else hidden
        hidden = self.add_branch(hidden, self._feed_forward(inputs), output_norm, feed_forward_key, wanted)
        return BlockOutput(hidden, weights, cache)

    @nn.nowrap
    def add_branch(
        self, hidden: jax.Array, branch: jax.Array, norm: nn.Module, key: DropoutKey | None, wanted: Array | None
    ) -> jax.Array:
        """Add a branch's output after dropout, and in a post-norm block normalise the sum."""
        architecture, branch = self.architecture, by_rows(branch)
        if self.compute.fused_norm and not self.is_initializing():
            params: Params = self.get_variable("params", str(norm.name))
            return add_and_norm(hidden, branch, params, architecture.norm_epsilon, architecture.dropout, key, wanted)
        hidden += dropout(branch, architecture.dropout, key, wanted)
        return hidden if architecture.norm_first else norm(hidden)

    def _feed_forward(self, hidden: jax.Array) -> jax.Array:
        architecture, size = self.architecture, self.architecture.inner_size
        expanded = activate(architecture.activation, self.make_dense(size, "expand", "feed_forward")(hidden))
        if architecture.gated:
            expanded *= self.make_dense(size, "gate", "feed_forward")(hidden)
        return self.make_dense(architecture.hidden, "contract", "feed_forward", ends_branch=True)(expanded)
