"""Muon: momentum, with each matrix's step made nearly orthogonal.

Optax's works on one matrix at a time, and on every device alike. Here matrices of one shape are stacked, so that they
compile once and each device can take a share of them.
"""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jbert import sharding
from jbert.config.values import Precision

_QUINTIC = (3.4445, -4.7750, 2.0315)  # Keller Jordan's: five rounds bring singular values to between 0.7 and 1.2
_ROUNDS = 5
_ADAM_STEP_SIZE = 0.2  # the usual root mean square of AdamW's step. Matching it lets both share a rate and a decay.


def muon(momentum: float, precision: Precision) -> optax.GradientTransformation:
    """Return Muon. Its momentum is float32, and its steps are sent and made orthogonal in `precision`."""
    orthogonalize = optax.stateless(lambda steps, _: _orthogonalized(steps, precision))
    return optax.chain(optax.trace(momentum, nesterov=True), orthogonalize)


def _orthogonalized(tree: Any, precision: Precision = "bfloat16") -> Any:
    matrices, structure = jax.tree.flatten(tree)
    groups = defaultdict(list)
    for index, matrix in enumerate(matrices):
        groups[matrix.shape].append(index)
    for shape, indices in groups.items():
        stack = sharding.shared_out(_newton_schulz, jnp.stack([matrices[index].astype(precision) for index in indices]))
        for index, matrix in zip(indices, stack, strict=True):
            matrices[index] = matrix.astype(jnp.float32) * (_ADAM_STEP_SIZE * max(shape) ** 0.5)
    return jax.tree.unflatten(structure, matrices)


def _newton_schulz(stack: jax.Array) -> jax.Array:
    """Bring each matrix's singular values near 1. bfloat16 is enough, as the iteration does not amplify rounding."""
    if stack.shape[1] > stack.shape[2]:  # the Gram matrix is cheaper on the short side
        return _newton_schulz(stack.mT).mT
    linear, cubic, quintic = _QUINTIC

    def refine(_: int, stack: jax.Array) -> jax.Array:
        gram = stack @ stack.mT
        return linear * stack + (cubic * gram + quintic * (gram @ gram)) @ stack

    norms = jnp.linalg.norm(stack.astype(jnp.float32), axis=(1, 2), keepdims=True)
    return jnp.asarray(jax.lax.fori_loop(0, _ROUNDS, refine, (stack / jnp.maximum(norms, 1e-12)).astype(stack.dtype)))
