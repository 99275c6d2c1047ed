"""Token, sentence and position embeddings."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.nn.dropout import dropout
from jbert.nn.layers import ModelPart, Table, dtype_of
from jbert.nn.positions import sinusoids
from jbert.sharding import by_rows, whole
from jbert.types import Array, DropoutKey, Tokens

_VOCABULARY_MULTIPLE = 128  # accelerators multiply matrices in tiles of this side


class Embeddings(ModelPart):
    """The sum of a token's embeddings, normalised in an encoder."""

    vocab_size: int

    def setup(self) -> None:
        # In bfloat16 the head copies the table anyway, to round it, so padding it costs nothing.
        multiple = _VOCABULARY_MULTIPLE if self.compute.precision == "bfloat16" else 1
        self.tokens = self.make_table(self.vocab_size, multiple)
        self.types = self.make_table(self.architecture.sentence_types)
        self.positions = self.make_table(self.architecture.max_positions)

    @nn.compact
    def __call__(self, tokens: Tokens, key: DropoutKey | None, encoders_table: Table | None = None) -> jax.Array:
        architecture, summed = self.architecture, _look_up(encoders_table or self.tokens, tokens.ids)
        if encoders_table and architecture.decoder_start == "frozen_pad":
            summed = jnp.where((tokens.positions == 0)[..., None], jax.lax.stop_gradient(summed), summed)
        if architecture.scale_embeddings:
            summed *= architecture.hidden**0.5
        if architecture.sentence_types and architecture.layer_type != "relative":
            summed += _look_up(self.types, jnp.minimum(tokens.type_ids, architecture.sentence_types - 1))
        if architecture.has_position_table:
            summed += _look_up(self.positions, tokens.positions)
        elif architecture.sinusoids:
            summed += sinusoids(tokens.positions, architecture.hidden)
        elif architecture.axial_shape:
            summed += self._axial(tokens.positions)
        if architecture.embedding_norm:
            summed = self.make_norm("norm")(summed)
        return dropout(summed.astype(dtype_of(self.compute.precision)), architecture.dropout, key)

    def _axial(self, positions: Array) -> jax.Array:
        """The positions lie on a grid, and each has its row's vector followed by its column's."""
        shape, sizes = self.architecture.axial_shape, self.architecture.axial_sizes
        init, parts = nn.initializers.truncated_normal(self.architecture.init_std), []
        for axis, places in enumerate(jnp.divmod(positions, shape[1])):
            parts.append(_look_up(Table(shape[axis], sizes[axis], embedding_init=init, name=f"axis_{axis}"), places))
        return jnp.concatenate(parts, axis=-1)


def _look_up(table: Table, ids: Array) -> jax.Array:
    return by_rows(jnp.take(whole(table.padded), ids, axis=0))
