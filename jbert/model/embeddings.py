"""Token, sentence and position embeddings."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.config import ModelConfig
from jbert.model.dropout import dropout
from jbert.model.layers import norm, table
from jbert.sharding import by_rows, whole
from jbert.types import Array, DropoutKey


class Embeddings(nn.Module):
    config: ModelConfig
    vocab_size: int

    def setup(self) -> None:
        self.tokens = table(self.config, self.vocab_size)
        self.types = table(self.config, self.config.sentence_types)
        self.positions = table(self.config, self.config.max_positions)

    @nn.compact
    def __call__(self, ids: Array, type_ids: Array, positions: Array, key: DropoutKey | None) -> jax.Array:
        summed = _look_up(self.tokens, ids)
        if self.config.sentence_types:
            summed += _look_up(self.types, jnp.minimum(type_ids, self.config.sentence_types - 1))
        if not self.config.rotary_base:
            summed += _look_up(self.positions, positions)
        return dropout(norm(self.config, "norm")(summed), self.config.dropout, key)


def _look_up(rows: nn.Embed, ids: Array) -> jax.Array:
    return by_rows(jnp.take(whole(rows.embedding), ids, axis=0))
