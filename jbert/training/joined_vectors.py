"""Hold a model's biases and norm scales as one vector while it trains.

BERT-large has about 250 of them. Updated one by one, each would cost several kernels that do next to nothing.
Checkpoints, evaluation and the layers themselves see them apart.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from jbert.types import Params

_JOINED = "joined vectors"


class VectorJoiner:
    """Joins and splits the vectors in the parameters, and in every tree that mirrors them, such as Adam's moments."""

    def __init__(self, shapes: Params, is_joined: Params) -> None:
        chosen = flatten_dict(is_joined)
        self._sizes = {path: shape.size for path, shape in flatten_dict(shapes).items() if chosen[path]}
        self._top_keys = shapes.keys()

    def join(self, tree: Any) -> Any:
        """Return the tree with the vectors of each set of parameters in it joined."""

        def is_params(node: Any) -> bool:
            return bool(self._sizes) and isinstance(node, dict) and node.keys() == self._top_keys

        return jax.tree.map(lambda node: self._join(node) if is_params(node) else node, tree, is_leaf=is_params)

    def split(self, tree: Any) -> Any:
        """Undo `join`."""

        def is_params(node: Any) -> bool:
            return isinstance(node, dict) and _JOINED in node

        return jax.tree.map(lambda node: self._split(node) if is_params(node) else node, tree, is_leaf=is_params)

    def _join(self, params: Params) -> Params:
        leaves = flatten_dict(params, keep_empty_nodes=True)
        parts = [leaves.pop(path) for path in self._sizes]
        # What is no array is the same for all vectors: a share of the rate, or an optimizer's mark to skip them.
        joined = jax.lax.concatenate(parts, 0) if isinstance(parts[0], jax.Array) else parts[0]
        return {**unflatten_dict(leaves), _JOINED: joined}

    def _split(self, params: Params) -> Params:
        leaves = flatten_dict(params, keep_empty_nodes=True)
        joined, ends = leaves.pop((_JOINED,)), list(itertools.accumulate(self._sizes.values()))
        parts = [joined] * len(ends) if isinstance(joined, optax.MaskedNode) else jnp.split(joined, ends[:-1])
        return dict(unflatten_dict(leaves | dict(zip(self._sizes, parts, strict=True))))
