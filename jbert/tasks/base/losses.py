"""Losses and metrics as weighted sums, which add up exactly over micro-batches and devices."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jbert.types import Array, Batch, Stat, Stats


def weighted(values: jax.Array, weights: Array) -> Stat:
    return Stat((values * weights).sum(), weights.sum())


def class_stats(logits: Mapping[str, jax.Array], batch: Batch, smoothing: float = 0) -> Stats:
    """Return each head's cross-entropy and accuracy. `smoothing` is the label smoothing."""
    stats = {}
    for term, term_logits in logits.items():
        losses, correct = _cross_entropy(term_logits, batch.targets[term], smoothing)
        stats[f"{term}_loss"] = weighted(losses, batch.weights[term])
        stats[f"{term}_accuracy"] = weighted(correct, batch.weights[term])
    return stats


def _cross_entropy(logits: jax.Array, targets: Array, smoothing: float) -> tuple[jax.Array, jax.Array]:
    """Return each target's loss, and whether it has the top logit. One maximum serves both, which saves an argmax."""
    top = jax.lax.stop_gradient(logits.max(axis=-1))
    # A gather would do, but its gradient is a scatter, for which the logits' gradient goes through memory in float32.
    at_target = jnp.where(jnp.arange(logits.shape[-1]) == targets[..., None], logits, 0).sum(axis=-1)
    aimed_at = (1 - smoothing) * at_target + smoothing * logits.mean(axis=-1) if smoothing else at_target
    return jnp.log(jnp.exp(logits - top[..., None]).sum(axis=-1)) + (top - aimed_at), at_target == top
