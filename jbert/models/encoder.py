"""The body of every model: embeddings and a stack of layers. A decoder is one whose tokens see no later ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.errors import UserError
from jbert.models.heads import Pooler
from jbert.models.reformer import ReversibleStack
from jbert.models.xlnet import RelativeStack
from jbert.nn.cache import Cache
from jbert.nn.dropout import dropout, fold_in, split_key
from jbert.nn.embeddings import Embeddings
from jbert.nn.layers import ModelPart, Table, gather
from jbert.nn.masks import Mask
from jbert.nn.positions import relative_buckets
from jbert.nn.stack import Stack, stack_trees
from jbert.sharding import whole
from jbert.types import Array, DropoutKey, Tokens

_STACKS = {"standard": Stack, "reversible": ReversibleStack, "relative": RelativeStack}


class Encoding(NamedTuple):
    """What the encoder gives, in float32."""

    hidden: jax.Array  # [B, L, H]
    layers: jax.Array | None  # [layers + 1, B, L, H], the embeddings first
    attention: jax.Array | None  # [layers, B, heads, L, L]
    caches: Sequence[Cache | None] | None = None  # with these tokens written into them


class Encoder(ModelPart):
    """Embeddings and a stack of blocks. It holds the pooler too, which is left to the heads that need it."""

    vocab_size: int

    def setup(self) -> None:
        self.embeddings = Embeddings(self.architecture, self.compute, self.vocab_size)
        self.projection = self.make_dense(self.architecture.hidden, "projection")
        self.layers = _STACKS[self.architecture.layer_type](self.architecture, self.compute)
        self.position_bias = nn.Embed(
            self.architecture.relative_buckets or 0,
            self.architecture.heads,
            embedding_init=nn.initializers.truncated_normal(self.architecture.init_std),
        )
        self.norm = self.make_norm("norm")
        self.pooler = Pooler(self.architecture, self.compute)

    def __call__(
        self,
        tokens: Tokens,
        key: DropoutKey | None = None,
        is_global: Array | None = None,
        *,
        depth: int | None = None,
        all_layers: bool = False,
        with_weights: bool = False,
        wanted: Array | None = None,
        caches: Sequence[Cache] | None = None,
        encoders_table: Table | None = None,
        **inputs: Any,
    ) -> Encoding:
        """Encode packed rows, through the first `depth` layers. `inputs` are those that only one kind of stack takes.

        With `wanted`, [B, T], which needs unrolled layers, the last hidden states are those at these positions.
        """
        architecture, (embeddings_key, layers_key) = self.architecture, split_key(key, 2)
        embedded, depth = self.embeddings(tokens, embeddings_key, encoders_table), depth or architecture.layers
        if architecture.embedding_size:
            embedded = self.projection(embedded)
        weights, written = None, None
        if architecture.layer_type == "reversible":
            if with_weights:
                raise UserError("A Reformer attends in chunks, and has no attention map. Pass another model.")
            states, written = self.layers(embedded, tokens, layers_key, depth, all_layers, caches, **inputs)
            embedded, hidden = jnp.concatenate([embedded, embedded], axis=-1), gather(states[-1], wanted)
        elif architecture.layer_type == "relative":
            hidden, states, weights = self.layers(embedded, tokens, layers_key, depth, **inputs)
            hidden = gather(hidden, wanted)
        else:
            bias = self._bias(tokens, caches) if architecture.relative_buckets else None
            mask = Mask(tokens.segment_ids, is_global=is_global, bias=bias, causal=architecture.causal)
            hidden, layers = self.layers(
                embedded, mask, tokens.positions, layers_key, depth, with_weights, wanted, caches, **inputs
            )
            states, written = [layer.hidden for layer in layers], [layer.cache for layer in layers]
            weights = stack_trees([layer.attention for layer in layers])
        if architecture.norm_first and depth == architecture.layers:
            hidden = self.norm(hidden)
        if architecture.layer_type == "reversible":
            hidden = dropout(hidden, architecture.dropout, fold_in(layers_key, architecture.layers), wanted)
        return Encoding(
            hidden=hidden.astype(jnp.float32),
            layers=jnp.stack([embedded, *states[:-1], hidden]).astype(jnp.float32) if all_layers else None,
            attention=weights if with_weights else None,
            caches=written if caches else None,
        )

    def _bias(self, tokens: Tokens, caches: Sequence[Cache] | None) -> jax.Array:
        """One serves all layers; and without a cache all rows, as an example's distances are those in its row."""
        places = jnp.arange(tokens.ids.shape[1])[None]
        queries, keys = (tokens.positions, caches[0].positions) if caches else (places, places)
        buckets = relative_buckets(self.architecture, queries, keys)
        return jnp.take(whole(self.position_bias.embedding).T, buckets, axis=1).swapaxes(0, 1)
