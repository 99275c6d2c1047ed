"""Reformer. Unlike BERT, it has local or LSH attention, a chunked feed-forward network, and reversible layers."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.config.values import AttentionKind
from jbert.errors import UserError
from jbert.models.variant_encoder import VariantEncoder
from jbert.models.variant_layer import VariantPart
from jbert.nn import chunked, reversible
from jbert.nn.cache import Cache
from jbert.nn.dropout import dropout, fold_in, split_key, whole_batch_key
from jbert.nn.layers import activate, gather
from jbert.nn.stack import StackOutput, new_layers, stack_trees
from jbert.sharding import by_rows
from jbert.types import Array, DropoutKey, Params, Tokens

_ATTENTION_WEIGHTS, _ATTENTION, _INNER, _FEED_FORWARD, _ROTATIONS = range(5)  # a layer's random draws


class ReformerEncoder(VariantEncoder):
    """An encoder with a reversible stack, whose output gets dropout."""

    @nn.nowrap
    def make_stack(self) -> nn.Module:
        return ReversibleStack(self.architecture, self.compute)

    def finish(self, hidden: jax.Array, key: DropoutKey | None, depth: int, positions: Array | None) -> jax.Array:
        hidden = super().finish(hidden, key, depth, positions)
        return dropout(hidden, self.architecture.dropout, fold_in(key, self.architecture.layers), positions)


class ReformerLayer(VariantPart):
    """The two branches of one layer. In LSH attention, one projection gives both queries and keys."""

    kind: AttentionKind

    def setup(self) -> None:
        architecture = self.architecture
        self.attention_norm, self.output_norm = self.make_norm("attention_norm"), self.make_norm("output_norm")
        for name in ("query", "key", "query_key", "value"):
            setattr(self, name, self.make_dense(architecture.attention_size, name))
        self.output = self.make_dense(architecture.hidden, "output")
        self.expand = self.make_dense(architecture.inner_size, "expand")
        self.contract = self.make_dense(architecture.hidden, "contract")

    def __call__(self, hidden: jax.Array) -> None:
        """Run both branches, only to create their parameters."""
        self._join_heads(self.project(hidden)[0])
        self.feed_forward(hidden, None, None)

    def project(self, hidden: jax.Array) -> list[jax.Array]:
        """Return the queries, keys and values, each [B, heads, L, head size]."""
        hidden, shape = self.attention_norm(hidden), (*hidden.shape[:2], self.architecture.heads, -1)
        parts = [self.query_key(hidden)] * 2 if self.kind == "lsh" else [self.query(hidden), self.key(hidden)]
        return [part.reshape(shape).swapaxes(1, 2) for part in (*parts, self.value(hidden))]

    def attend(
        self, hidden: jax.Array, segment_ids: Array, rotations: Array, key: DropoutKey | None, buckets: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Return the attention branch's output, and each token's buckets."""
        architecture, precision, (query, keys, value) = self.architecture, self.compute.precision, self.project(hidden)
        dropping = architecture.attention_dropout, fold_in(key, _ATTENTION_WEIGHTS)
        if self.kind == "local":
            buckets = jnp.zeros((*query.shape[:2], architecture.hashes, query.shape[2]), jnp.int32)
            context = chunked.attend_locally(
                precision, (query, keys, value), segment_ids, architecture.local_chunk, *dropping
            )
        else:
            buckets = chunked.hash_vectors(query, rotations, architecture.buckets) if buckets is None else buckets
            context = chunked.attend_by_hash(
                precision, (query, value), buckets, segment_ids, architecture.lsh_chunk, *dropping
            )
        return dropout(self._join_heads(context), architecture.dropout, fold_in(key, _ATTENTION)), buckets

    def attend_with_cache(
        self, hidden: jax.Array, tokens: Tokens, rotations: Array, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        """Attend for whole prompts, or for one more token of each, and return the updated cache too."""
        architecture, precision, (query, keys, value) = self.architecture, self.compute.precision, self.project(hidden)
        cache = cache.write(keys.swapaxes(1, 2), value.swapaxes(1, 2), tokens.positions)
        if hidden.shape[1] > 1:
            return self.attend(hidden, tokens.segment_ids, rotations, None, None)[0], cache
        if self.kind == "local":
            earliest = (tokens.positions // architecture.local_chunk - 1) * architecture.local_chunk
            context = cache.attend(precision, query.swapaxes(1, 2), tokens.positions, earliest).swapaxes(1, 2)
        else:
            buckets = chunked.hash_vectors(cache.keys, rotations, architecture.buckets)
            chunking = architecture.lsh_chunk, architecture.row_multiple or 1
            context = chunked.attend_by_hash_to_cache(
                precision, query, cache, buckets, tokens.positions[:, 0], *chunking
            )
        return self._join_heads(context), cache

    def feed_forward(self, hidden: jax.Array, key: DropoutKey | None, places: Array | None) -> jax.Array:
        """Return the feed-forward branch's output. `places` give a chunk the dropout mask of the whole row."""
        rate, expanded = self.architecture.dropout, self.expand(self.output_norm(hidden))
        expanded = activate(self.architecture.activation, dropout(expanded, rate, fold_in(key, _INNER), places))
        return dropout(by_rows(self.contract(expanded)), rate, fold_in(key, _FEED_FORWARD), places).astype(jnp.float32)

    def _join_heads(self, context: jax.Array) -> jax.Array:
        joined = context.swapaxes(1, 2).reshape(context.shape[0], context.shape[2], -1)
        return by_rows(self.output(joined)).astype(jnp.float32)


class ReversibleStack(VariantPart):
    """Layers "0", "1", …. The streams stay in float32, since the backward pass subtracts what was added to them."""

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
        caches: Sequence[Cache] | None = None,
        rotations: Array | None = None,
    ) -> StackOutput:
        """Run the layers as `Stack` does. Each hidden state has both streams side by side.

        `rotations`, [heads, head size, hashes, half the buckets], are drawn anew in training, and otherwise fixed.
        """
        if with_weights:
            raise UserError("A Reformer attends in chunks, and has no attention map. Pass another model.")
        doubled, hidden = jnp.concatenate([hidden, hidden], axis=-1), hidden.astype(jnp.float32)
        if self.is_initializing():
            self._create_params(hidden)
            return StackOutput(doubled, [doubled] * depth if all_layers else None)
        params: list[Params] = [self.get_variable("params", str(layer)) for layer in range(depth)]
        draws = [(key, self._draw_rotations(key) if rotations is None else rotations) for key in split_key(key, depth)]
        if caches is None:
            states = self._run(params, draws, hidden, tokens, all_layers)
        else:
            states, caches = self._run_with_caches(params, [draw[1] for draw in draws], hidden, tokens, caches)
        layer_inputs = [doubled, *states[:-1]] if all_layers else None
        return StackOutput(gather(states[-1], output_positions), layer_inputs, caches=caches)

    def _run(
        self, params: list[Params], draws: list[Any], hidden: jax.Array, tokens: Tokens, all_layers: bool
    ) -> list[jax.Array]:
        """Return the output of the last layer, or of each. `draws` has each layer's dropout key and rotations."""
        architecture, depth = self.architecture, len(params)
        length, names = hidden.shape[1], list(dict.fromkeys(architecture.layer_kinds[:depth]))
        padding = [(0, 0), (0, -length % (architecture.row_multiple or 1))]
        hidden, segment_ids = jnp.pad(hidden, [*padding, (0, 0)]), jnp.pad(tokens.segment_ids, padding)
        indices = jnp.array([names.index(kind) for kind in architecture.layer_kinds[:depth]])
        layers = reversible.Layers(indices, stack_trees(draws), segment_ids)
        stacked = stack_trees(list(map(_in_local_form, params)))
        kinds = tuple(map(self._layer_kind, names))
        if all_layers:
            _, (streams, _) = reversible.run_layers(kinds, stacked, layers, (hidden, hidden))
            return list(jnp.concatenate(streams, axis=-1)[:, :, :length])
        last = reversible.run_reversibly(kinds, stacked, layers, (hidden, hidden))
        return [jnp.concatenate(last, axis=-1)[:, :length]]

    @nn.nowrap
    def _layer_kind(self, kind: AttentionKind) -> reversible.LayerKind:
        layer = ReformerLayer(self.architecture, self.compute, kind, parent=None)
        chunk = self.architecture.feed_forward_chunk

        def attend(params: Params, hidden: jax.Array, draw: Any, segment_ids: Array, buckets: jax.Array | None) -> Any:
            key, rotations = draw
            params = params | {"query_key": params["query"]}
            return layer.apply({"params": params}, hidden, segment_ids, rotations, key, buckets, method="attend")

        def feed_forward(params: Params, hidden: jax.Array, draw: Any, _: Array) -> Any:
            run = functools.partial(layer.apply, {"params": params}, method="feed_forward")
            rows, length, size = hidden.shape
            if not chunk or length <= chunk:
                return run(hidden, draw[0], None)
            parts = jnp.pad(hidden, [(0, 0), (0, -length % chunk), (0, 0)]).reshape(rows, -1, chunk, size)
            places = jnp.arange(parts.shape[1] * chunk).reshape(-1, 1, chunk)
            one_chunk = jax.checkpoint(lambda inputs: run(inputs[0], draw[0], inputs[1]), prevent_cse=False)
            outputs = jax.lax.map(one_chunk, (parts.swapaxes(0, 1), places))
            return outputs.swapaxes(0, 1).reshape(rows, -1, size)[:, :length]

        return reversible.LayerKind(attend, feed_forward)

    def _run_with_caches(
        self, params: list[Params], rotations: list[Array], hidden: jax.Array, tokens: Tokens, caches: Sequence[Cache]
    ) -> tuple[list[jax.Array], list[Cache]]:
        first, second, written = hidden, hidden, []
        for kind, block, rotation, cache in zip(self.architecture.layer_kinds, params, rotations, caches, strict=True):
            layer = ReformerLayer(self.architecture, self.compute, kind, parent=None).bind({"params": block})
            attended, cache = layer.attend_with_cache(second, tokens, rotation, cache)
            first += attended
            second += layer.feed_forward(first, None, None)
            written.append(cache)
        return [jnp.concatenate([first, second], axis=-1)], written

    def _draw_rotations(self, key: DropoutKey | None) -> jax.Array:
        architecture, key = self.architecture, whole_batch_key(fold_in(key, _ROTATIONS))
        head_size = architecture.attention_size // architecture.heads
        shape = (architecture.heads, head_size, architecture.hashes, sum(architecture.buckets) // 2)
        return jax.random.normal(jax.random.key(0) if key is None else key, shape)

    def _create_params(self, hidden: jax.Array) -> None:
        layer = ReformerLayer(self.architecture, self.compute, "local", parent=None)
        layers = new_layers(layer, self.make_rng("params"), self.architecture.layers, hidden)
        for number, (kind, params) in enumerate(zip(self.architecture.layer_kinds, layers, strict=True)):
            if kind == "lsh":
                params["query_key"] = params.pop("query")
                del params["key"]
            self.put_variable("params", str(number), params)


def _in_local_form(params: Params) -> Params:
    """Give an LSH layer's one projection the names of a local layer's two, as one loop runs both kinds."""
    if "query_key" not in params:
        return params
    others = {name: part for name, part in params.items() if name != "query_key"}
    return others | {"query": params["query_key"], "key": params["query_key"]}
