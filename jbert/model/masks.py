"""Who may attend to whom, described rather than drawn, so that each kernel can build just what it needs."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jbert.config import ModelConfig
from jbert.model.layers import product
from jbert.types import Array

FORBIDDEN = -1e30  # finite, so that a query with no key at all gives no NaN


class Projections(NamedTuple):
    query: jax.Array  # each [B, L, heads, head size]
    key: jax.Array
    value: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionMask:
    segment_ids: Array  # [B, L]
    positions: Array | None = None  # [B, L], for rotary positions
    is_global: Array | None = None  # [B, L]: the tokens that see their whole example, and that all of it sees
    causal: bool = dataclasses.field(default=False, metadata={"static": True})  # no token sees a later one

    def dense(self, window: int) -> Array:
        """[B, 1, L, L]. Padding attends to padding."""
        allowed = self.segment_ids[:, None, :, None] == self.segment_ids[:, None, None, :]
        places = jnp.arange(self.segment_ids.shape[1])
        if self.causal:
            allowed &= places[:, None] >= places
        if not window:
            return allowed
        in_sight = jnp.abs(places[:, None] - places) <= window // 2
        return allowed & (in_sight if self.is_global is None else in_sight | self.is_global[:, None, None, :])


def scores_of(config: ModelConfig, equation: str, query: jax.Array, key: jax.Array, allowed: Array) -> jax.Array:
    return jnp.where(allowed, product(config, equation, query, key) * query.shape[-1] ** -0.5, FORBIDDEN)


def global_tokens(head: str, ids: Array, positions: Array, segment_ids: Array, separator_id: int) -> jax.Array | None:
    """Those that Longformer makes global for a task: [CLS] for a class, the question for a span, or the choice."""
    if head not in ("classify", "span", "choice"):
        return None
    separators = jnp.cumsum(ids == separator_id, axis=1)
    openings = jnp.arange(ids.shape[1]) - positions
    in_first_text = separators == jnp.take_along_axis(separators, openings, axis=1)
    chosen = {
        "classify": positions == 0,
        "span": in_first_text,
        "choice": ~jnp.roll(in_first_text, 2, axis=1) & (positions >= 2),  # past the two separators
    }
    return jnp.asarray(chosen[head] & (segment_ids > 0))
