"""The Transformer encoder."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jbert.models.heads import Pooler
from jbert.nn.dropout import split_key
from jbert.nn.embeddings import Embeddings
from jbert.nn.layers import ModelPart
from jbert.nn.masks import Mask
from jbert.nn.stack import Stack, stack_trees
from jbert.types import Array, DropoutKey, Tokens


class Encoding(NamedTuple):
    """What the encoder gives, in float32."""

    hidden: jax.Array  # [B, L, H]
    layers: jax.Array | None  # [layers + 1, B, L, H], the embeddings first
    attention: jax.Array | None  # [layers, B, heads, L, L]


class Encoder(ModelPart):
    """Embeddings and a stack of blocks. It holds the pooler too, which is left to the heads that need it."""

    vocab_size: int

    def setup(self) -> None:
        self.embeddings = Embeddings(self.architecture, self.compute, self.vocab_size)
        self.projection = self.make_dense(self.architecture.hidden, "projection")
        self.layers = Stack(self.architecture, self.compute)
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
    ) -> Encoding:
        """Encode packed rows, through the first `depth` layers.

        With `wanted`, [B, T], which needs unrolled layers, the last hidden states are those at these positions.
        """
        architecture, (embeddings_key, layers_key) = self.architecture, split_key(key, 2)
        embedded = self.embeddings(tokens, embeddings_key)
        if architecture.embedding_size:
            embedded = self.projection(embedded)
        mask, depth = Mask(tokens.segment_ids, is_global=is_global), depth or architecture.layers
        hidden, layers = self.layers(embedded, mask, tokens.positions, layers_key, depth, with_weights, wanted)
        if architecture.norm_first and depth == architecture.layers:
            hidden = self.norm(hidden)
        states = [embedded, *(layer.hidden for layer in layers[:-1]), hidden]
        return Encoding(
            hidden=hidden.astype(jnp.float32),
            layers=jnp.stack(states).astype(jnp.float32) if all_layers else None,
            attention=stack_trees([layer.attention for layer in layers]) if with_weights else None,
        )
