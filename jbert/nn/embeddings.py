"""Token, sentence and position embeddings."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.nn.dropout import dropout
from jbert.nn.layers import ModelPart
from jbert.sharding import by_rows, whole
from jbert.types import Array, DropoutKey, Tokens


class Embeddings(ModelPart):
    """The sum of a token's embeddings, normalised."""

    vocab_size: int

    def setup(self) -> None:
        self.tokens = self.make_table(self.vocab_size)
        self.types = self.make_table(self.architecture.sentence_types)
        self.positions = self.make_table(self.architecture.max_positions)

    @nn.compact
    def __call__(self, tokens: Tokens, key: DropoutKey | None) -> jax.Array:
        architecture, summed = self.architecture, _look_up(self.tokens, tokens.ids)
        if architecture.sentence_types:
            summed += _look_up(self.types, jnp.minimum(tokens.type_ids, architecture.sentence_types - 1))
        if not architecture.rotary_base:
            summed += _look_up(self.positions, tokens.positions)
        return dropout(self.make_norm("norm")(summed), architecture.dropout, key)


def _look_up(table: nn.Embed, ids: Array) -> jax.Array:
    return by_rows(jnp.take(whole(table.embedding), ids, axis=0))
