"""`finetune.class_weights`: how much each label counts in the loss."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jbert.data.labelled.labels import Labels, is_number
from jbert.errors import UserError
from jbert.types import Batch

BALANCED = ("balanced",)


def balanced(names: Sequence[str], against: np.ndarray | float, counts: np.ndarray) -> tuple[str, ...]:
    """Entries that give each label `against` over its count. One that never occurs has no use for a weight."""
    weights = against / np.maximum(counts, 1)
    return tuple(f"{name}:{weight:.6g}" for name, weight, count in zip(names, weights, counts, strict=True) if count)


def parse_weights(entries: Sequence[str], labels: Labels) -> np.ndarray:
    """From entries such as `spam:5`. The other labels have 1."""
    weights = np.ones(len(labels.names), np.float32)
    for entry in () if entries == BALANCED else entries:
        name, colon, number = entry.rpartition(":")
        if not (colon and is_number(number) and 0 < float(number) < math.inf):
            raise UserError(
                f"finetune.class_weights cannot hold `{entry}`. Set it to `balanced`, or to labels with weights "
                f"above 0, as in {labels.names[-1]}:5."
            )
        weights[labels.index(name, "finetune.class_weights")] = float(number)
    return weights


def by_class(batch: Batch, term: str, weights: np.ndarray) -> Batch:
    """The loss becomes a weighted mean, as in PyTorch. The step wants no weight under 1, and the scale cancels."""
    own = jnp.asarray(weights / weights.min())[jnp.asarray(batch.targets[term][..., 0], jnp.int32)]
    return batch._replace(weights=batch.weights | {term: batch.weights[term] * own})
