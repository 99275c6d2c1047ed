"""XLNet. Unlike BERT, it attends by relative position and segment, over a memory too, and in two streams.

The content stream is an ordinary encoder's. The query stream stands at the tokens to predict, and knows their positions
but not what they are.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.models.variant_encoder import VariantEncoder
from jbert.models.variant_layer import VariantPart
from jbert.nn.dropout import dropout, split_key, whole_batch_key
from jbert.nn.layers import activate, dtype_of, gather, product
from jbert.nn.masks import FORBIDDEN
from jbert.nn.positions import sinusoids
from jbert.nn.stack import StackOutput, new_layers, stack_trees, with_remat
from jbert.sharding import by_rows
from jbert.types import Array, DropoutKey, Params, Tokens


class Permutation(NamedTuple):
    """The order in which a row's tokens are predicted."""

    ranks: Array  # [B, L]: a token's content is seen from its own rank on; all see those of rank -1
    targets: Array  # [B, T]: where the query stream stands


class Memory(NamedTuple):
    """The text that ends where each row begins."""

    states: Array  # [layers, B, M, H]: each layer's input
    segment_ids: Array  # [B, M]: the example of the row that it leads up to, or 0


class Sight(NamedTuple):
    """What one stream's queries know of each key, as [B, 1, queries, keys]."""

    allowed: jax.Array
    in_other_text: jax.Array  # the query and the key are in different texts of a pair
    places: Array | None  # [B, queries]: where in the row they stand; None if there is one at each position


class XlnetEncoder(VariantEncoder):
    """An encoder with XLNet's stack."""

    @nn.nowrap
    def make_stack(self) -> nn.Module:
        return RelativeStack(self.architecture, self.compute)


class RelativeBlock(VariantPart):
    """A post-norm block whose parameters both streams share."""

    def setup(self) -> None:
        hidden, init = self.architecture.hidden, nn.initializers.truncated_normal(self.architecture.init_std)
        for name in ("query", "key", "value", "position", "output"):
            setattr(self, name, self.make_dense(hidden, name))
        self.expand = self.make_dense(self.architecture.inner_size, "expand")
        self.contract = self.make_dense(hidden, "contract")
        self.attention_norm, self.output_norm = self.make_norm("attention_norm"), self.make_norm("output_norm")
        # What each query adds to itself before it is compared with a key's content, its distance and its text.
        self.query_biases = [self.param(f"{name}_bias", init, (hidden,)) for name in ("content", "position", "segment")]
        self.segments = self.param("segments", init, (2, hidden))

    def __call__(
        self, streams: list[jax.Array], sights: list[Sight], memory: Array, distances: Array, key: DropoutKey | None
    ) -> tuple[list[jax.Array], jax.Array]:
        """Return the streams, with the content first, and the content's attention weights."""
        context = jnp.concatenate([memory.astype(streams[0].dtype), streams[0]], axis=1)
        keys, values, positions = map(self._by_head, (self.key(context), self.value(context), self.position(distances)))
        rate, precision, outputs, weights = self.architecture.dropout, self.compute.precision, [], []
        for hidden, sight, stream_key in zip(streams, sights, split_key(key, len(streams)), strict=True):
            weights_key, attention_key, inner_key, feed_forward_key = split_key(stream_key, 4)
            weights.append(self._weights(hidden, keys, positions, sight))
            kept = dropout(weights[-1], self.architecture.attention_dropout, weights_key)
            attended = self.output(product(precision, "bhqk,bkhd->bqhd", kept, values).reshape(hidden.shape))
            hidden = self.attention_norm(hidden + dropout(by_rows(attended), rate, attention_key))
            expanded = dropout(activate(self.architecture.activation, self.expand(hidden)), rate, inner_key)
            outputs.append(self.output_norm(hidden + dropout(by_rows(self.contract(expanded)), rate, feed_forward_key)))
        return outputs, weights[0]

    def _weights(self, hidden: jax.Array, keys: jax.Array, positions: jax.Array, sight: Sight) -> jax.Array:
        precision, query, count = self.compute.precision, self.query(hidden), keys.shape[1]
        for_content, for_position, for_segment = (self._by_head(query + bias) for bias in self.query_biases)
        by_distance = product(precision, "bqhd,rhd->bhqr", for_position, positions)
        by_text = product(precision, "bqhd,shd->sbhq", for_segment, self._by_head(self.segments))[..., None]
        scores = product(precision, "bqhd,bkhd->bhqk", for_content, keys) + _at_keys(by_distance, sight.places, count)
        scores += jnp.where(sight.in_other_text, by_text[1], by_text[0])
        weights = jax.nn.softmax(jnp.where(sight.allowed, scores * keys.shape[-1] ** -0.5, FORBIDDEN))
        return weights * sight.allowed  # a query that may see nothing would otherwise see everything, its answer too

    def _by_head(self, values: jax.Array) -> jax.Array:
        heads = self.architecture.heads
        return values.reshape(*values.shape[:-1], heads, self.architecture.hidden // heads)


def _at_keys(by_distance: jax.Array, places: Array | None, keys: int) -> jax.Array:
    """Turn scores for each distance, from `keys` down to 1 - L, into scores for each key, [B, heads, queries, keys]."""
    rows, heads, queries, distances = by_distance.shape
    if places is not None:
        columns = (distances - keys - places)[:, None, :, None] + jnp.arange(keys)
        return jnp.take_along_axis(by_distance, columns, axis=-1, mode="clip")
    # Each query starts one column further left, which rows that are one shorter give without a gather.
    flat = by_distance.reshape(rows, heads, queries * distances)[..., queries:]
    return flat.reshape(rows, heads, queries, distances - 1)[..., :keys]


class RelativeStack(VariantPart):
    """Blocks "0", "1", …, and the vector that the query stream starts from."""

    @nn.compact
    def __call__(
        self,
        hidden: jax.Array,
        tokens: Tokens,
        key: DropoutKey | None,
        *,
        depth: int,
        all_layers: bool = False,
        with_weights: bool = False,
        output_positions: Array | None = None,
        permutation: Permutation | None = None,
        memory: Memory | None = None,
    ) -> StackOutput:
        """Run the layers as `Stack` does. With a permutation, the last hidden states are the query stream's."""
        architecture, compute, (rows, length, size) = self.architecture, self.compute, hidden.shape
        start = self.param("query_start", nn.initializers.truncated_normal(architecture.init_std), (size,))
        memory = memory or Memory(jnp.zeros((depth, rows, 0, size)), jnp.zeros((rows, 0), jnp.int32))
        *layer_keys, query_key, distances_key, output_key = split_key(key, depth + 3)
        streams = [hidden]
        if permutation:
            queries = jnp.broadcast_to(start.astype(dtype_of(compute.precision)), (*permutation.targets.shape, size))
            streams.append(dropout(by_rows(queries), architecture.dropout, query_key))
        sights, keys = _sights(tokens, permutation, memory), memory.segment_ids.shape[1] + length
        distances = sinusoids(keys - jnp.arange(keys + length), size)
        distances = dropout(distances[None], architecture.dropout, whole_batch_key(distances_key))[0]

        block = RelativeBlock(architecture, compute, parent=None)
        if self.is_initializing():
            inputs = (streams, sights, memory.states[0], distances, None)
            for number, params in enumerate(new_layers(block, self.make_rng("params"), depth, *inputs)):
                self.put_variable("params", str(number), params)

        def run_layer(streams: list[jax.Array], layer: tuple[Params, Array, DropoutKey | None]) -> Any:
            params, states, key = layer
            outputs: Any = block.apply({"params": params}, streams, sights, states, distances, key)
            return outputs[0], (outputs[0][0], outputs[1])

        step = with_remat(compute, run_layer, compute.scan)
        layers: Any = [(self.get_variable("params", str(n)), memory.states[n], layer_keys[n]) for n in range(depth)]
        if compute.scan:
            streams, (contents, weights) = jax.lax.scan(step, streams, stack_trees(layers))
        else:
            outputs = []
            for layer in layers:
                streams, output = step(streams, layer)
                outputs.append(output)
            contents, weights = stack_trees(outputs)
        last = gather(dropout(streams[-1], architecture.dropout, output_key), output_positions)
        return StackOutput(last, [hidden, *contents[:-1]] if all_layers else None, weights if with_weights else None)


def _sights(tokens: Tokens, permutation: Permutation | None, memory: Memory) -> list[Sight]:
    """Return what the content stream sees, and the query stream. The memory counts as part of a pair's first text."""
    before = [(0, 0), (memory.segment_ids.shape[1], 0)]
    key_segment_ids = jnp.concatenate([memory.segment_ids, tokens.segment_ids], axis=1)
    allowed = tokens.segment_ids[:, :, None] == key_segment_ids[:, None]
    in_other_text = tokens.type_ids[:, :, None] != jnp.pad(tokens.type_ids, before)[:, None]
    if not permutation:
        return [Sight(allowed[:, None], in_other_text[:, None], None)]
    ranks, targets = permutation.ranks[:, :, None], permutation.targets
    key_ranks = jnp.pad(permutation.ranks, before, constant_values=-1)[:, None]
    return [
        Sight((allowed & (key_ranks <= ranks))[:, None], in_other_text[:, None], None),
        Sight(
            gather(allowed & (key_ranks < ranks), targets)[:, None], gather(in_other_text, targets)[:, None], targets
        ),
    ]
