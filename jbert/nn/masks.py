"""A description of which tokens may attend to which, so that each kernel can build just what it needs."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jbert.config.values import Precision
from jbert.nn.layers import product
from jbert.types import Array, Tokens

FORBIDDEN = -1e30  # finite, so that a query with no key at all gives no NaN

GlobalTokens = Literal["first_token", "first_text", "second_text"]  # of each example


class Projections(NamedTuple):
    """Attention's inputs, each [B, L, heads, head size]."""

    query: jax.Array
    key: jax.Array
    value: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """A query sees the keys of its own segment, within the limits that the other fields set."""

    segment_ids: Array  # [B, L], of the queries
    key_segment_ids: Array | None = None  # if the keys are other tokens than the queries
    is_global: Array | None = None  # [B, L]: the tokens that their whole example sees, whatever the window
    bias: Array | None = None  # [B or 1, heads, queries, keys]: added to the scores
    causal: bool = dataclasses.field(default=False, metadata={"static": True})  # no token sees a later one
    window: int = dataclasses.field(default=0, metadata={"static": True})  # a token sees half of it each way; 0 is all

    def with_window(self, window: int) -> "Mask":
        return dataclasses.replace(self, window=window)

    def dense(self) -> Array:
        """Return the mask as an array, [B, 1, queries, keys]. Padding attends to padding."""
        key_segment_ids = self.segment_ids if self.key_segment_ids is None else self.key_segment_ids
        allowed = self.segment_ids[:, None, :, None] == key_segment_ids[:, None, None, :]
        distance = jnp.arange(self.segment_ids.shape[1])[:, None] - jnp.arange(key_segment_ids.shape[1])
        if self.causal:
            allowed &= distance >= 0
        if not self.window:
            return allowed
        in_sight = jnp.abs(distance) <= self.window // 2
        return allowed & (in_sight if self.is_global is None else in_sight | self.is_global[:, None, None, :])


def masked_scores(
    precision: Precision, equation: str, query: jax.Array, key: jax.Array, allowed: Array, bias: Array | None = None
) -> jax.Array:
    scores = product(precision, equation, query, key) * query.shape[-1] ** -0.5
    return jnp.where(allowed, scores if bias is None else scores + bias, FORBIDDEN)


def global_tokens(which: GlobalTokens, tokens: Tokens, separator_id: int) -> jax.Array:
    """Return which tokens, [B, L], are Longformer's global tokens."""
    is_real = tokens.segment_ids > 0
    if which == "first_token":
        return jnp.asarray((tokens.positions == 0) & is_real)
    separators = jnp.cumsum(tokens.ids == separator_id, axis=1)
    starts = jnp.arange(tokens.ids.shape[1]) - tokens.positions
    in_first_text = separators == jnp.take_along_axis(separators, starts, axis=1)
    if which == "first_text":
        return in_first_text & is_real
    return ~jnp.roll(in_first_text, 2, axis=1) & (tokens.positions >= 2) & is_real  # past the two separators
