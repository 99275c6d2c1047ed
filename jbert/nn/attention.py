"""Multi-head attention within each packed example: to itself, or from its target to its source."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.config import Compute
from jbert.config.values import Precision
from jbert.nn import causal, kernels, windows
from jbert.nn.attention_dropout import drop_weights
from jbert.nn.cache import Cache, SourceCache
from jbert.nn.layers import ModelPart, affine, gather, product
from jbert.nn.masks import Mask, Projections, masked_scores
from jbert.nn.positions import rotary_frequencies, rotate
from jbert.types import Array, DropoutKey

GLOBAL_PREFIX = "global_"


def attend(compute: Compute, inputs: Projections, mask: Mask, rate: float, key: DropoutKey | None) -> jax.Array:
    """The context, [B, L, heads, head size], with dropout at `rate` on the weights."""
    if kernels.takes(compute.attention, mask):
        return kernels.attend(compute.attention, inputs, mask, rate, key)
    if windows.saves_work(mask):
        return windows.attend(compute.precision, inputs, mask, rate, key)
    if causal.saves_work(mask):
        return causal.attend(compute.precision, inputs, mask, rate, key)
    return attend_plainly(compute.precision, inputs, mask, rate, key)[0]


def attend_plainly(
    precision: Precision, inputs: Projections, mask: Mask, rate: float, key: DropoutKey | None
) -> tuple[jax.Array, jax.Array]:
    """The context, and the whole square of weights, [B, heads, L, L]."""
    scores = masked_scores(precision, "bqhd,bkhd->bhqk", inputs.query, inputs.key, mask.dense(), mask.bias)
    weights = jax.nn.softmax(scores)
    kept = drop_weights(weights, rate, key, *jnp.ix_(*map(jnp.arange, weights.shape[1:])))
    return product(precision, "bhqk,bkhd->bqhd", kept, inputs.value), weights


class Source(NamedTuple):
    """What an encoder made of the sources. A target has the segment id of its own."""

    hidden: jax.Array
    segment_ids: Array


class _Attention(ModelPart):
    @nn.nowrap
    def to_heads(self, name: str, hidden: jax.Array) -> jax.Array:
        architecture = self.architecture
        values = self.make_dense(architecture.attention_size, name, "attention")(hidden)
        return values.reshape(*hidden.shape[:2], architecture.heads, -1)

    @nn.nowrap
    def scaled(self, query: jax.Array) -> jax.Array:
        """Every kernel divides the scores by the root of the head size. For T5, which does not, this undoes it."""
        return query if self.architecture.scale_scores else query * query.shape[-1] ** 0.5

    @nn.nowrap
    def from_heads(self, context: jax.Array, wanted: Array | None = None) -> jax.Array:
        output = self.make_dense(self.architecture.hidden, "output", "attention", ends_branch=True)
        return output(gather(context.reshape(*context.shape[:2], -1), wanted))


class CrossAttention(_Attention):
    """From each target to its source. Once a cache holds the source's keys and values, the source is not needed."""

    @nn.compact
    def __call__(
        self, hidden: jax.Array, segment_ids: Array, source: Source | None, key: DropoutKey | None, cache: Cache | None
    ) -> tuple[jax.Array, Cache | None]:
        query, precision = self.scaled(self.to_heads("query", hidden)), self.compute.precision
        if source is not None:
            keys, values = self.to_heads("key", source.hidden), self.to_heads("value", source.hidden)
            if cache is None:
                inputs, mask = Projections(query, keys, values), Mask(segment_ids, source.segment_ids)
                context, _ = attend_plainly(precision, inputs, mask, self.architecture.attention_dropout, key)
                return self.from_heads(context), None
            cache = cache._replace(
                source=SourceCache(keys.swapaxes(1, 2), values.swapaxes(1, 2), source.segment_ids > 0)
            )
        assert cache is not None
        return self.from_heads(cache.attend_to_source(precision, query)), cache


class SelfAttention(_Attention):
    """The projections and attention of one block. It gives the weights too if asked, which takes plain attention."""

    with_weights: bool = False

    @nn.compact
    def __call__(
        self,
        hidden: jax.Array,
        mask: Mask,
        positions: Array | None,
        key: DropoutKey | None,
        wanted: Array | None = None,
        cache: Cache | None = None,
    ) -> tuple[jax.Array, jax.Array | None, Cache | None]:
        architecture, precision, weights = self.architecture, self.compute.precision, None
        rate, inputs = architecture.attention_dropout, self._project(hidden, mask, positions)
        global_inputs = self._project(hidden, mask, positions, GLOBAL_PREFIX) if architecture.global_tokens else inputs
        if self.is_initializing():  # from rows of one token, which suit no kernel
            context = inputs.value
        elif cache is not None:
            assert positions is not None
            cache = cache.write(inputs.key, inputs.value, positions)
            context = cache.attend(precision, inputs.query, positions, bias=mask.bias)
        elif self.with_weights:
            context, weights = attend_plainly(precision, inputs, mask, rate, key)
        else:
            context = attend(self.compute, inputs, mask, rate, key)

        if mask.is_global is not None and not self.is_initializing():
            # A global token sees its whole example, through projections of its own.
            if windows.saves_work(mask) and not self.with_weights:
                global_context = windows.attend_from_global(precision, global_inputs, mask, rate, key)
            else:
                global_context, global_weights = attend_plainly(
                    precision, global_inputs, mask.with_window(0), rate, key
                )
                if weights is not None:
                    weights = jnp.where(mask.is_global[:, None, :, None], global_weights, weights)
            context = jnp.where(mask.is_global[..., None, None], global_context, context)
        return self.from_heads(context, wanted), weights, cache

    def _project(self, hidden: jax.Array, mask: Mask, positions: Array | None, prefix: str = "") -> Projections:
        architecture = self.architecture
        names = [prefix + name for name in Projections._fields]
        if kernels.reads_joined_projections(self.compute.attention, mask) and not self.is_initializing():
            query, key, value = self._project_at_once(hidden, names)
        else:
            query, key, value = (self.to_heads(name, hidden) for name in names)
        query = self.scaled(query)
        if architecture.rotary_base:
            assert positions is not None
            frequencies = rotary_frequencies(architecture, mask.window)
            query, key = rotate(query, positions, frequencies), rotate(key, positions, frequencies)
        return Projections(query, key, value)

    def _project_at_once(self, hidden: jax.Array, names: list[str]) -> list[jax.Array]:
        """Make the three projections in one product. They are joined head by head, as a tensor mesh splits them."""
        heads, precision = self.architecture.heads, self.compute.precision

        def join(*parts: jax.Array) -> jax.Array:
            leading = parts[0].shape[:-1]
            return jnp.concatenate([part.reshape(*leading, heads, -1) for part in parts], -1).reshape(*leading, -1)

        dense = jax.tree.map(join, *(self.get_variable("params", name) for name in names))
        joined = affine(precision, hidden, dense["kernel"], dense.get("bias"), precision)
        return jnp.split(joined.reshape(*hidden.shape[:2], heads, -1), 3, axis=-1)
