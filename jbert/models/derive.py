"""Derive one model's parameters from another's: for longer texts, with global tokens, or with fewer layers."""

import numpy as np

from jbert.config import Architecture
from jbert.nn.attention import GLOBAL_PREFIX
from jbert.nn.masks import Projections
from jbert.types import Params


def adapted(params: Params, architecture: Architecture) -> Params:
    """Return the parameters with the positions, sentence types and global projections that the architecture has."""
    embeddings, layers = dict(params["encoder"]["embeddings"]), params["encoder"]["layers"]
    if "positions" in embeddings:
        rows = embeddings["positions"]["embedding"]
        if "types" in embeddings and not architecture.sentence_types:  # every token then counts as sentence A
            rows = rows + embeddings.pop("types")["embedding"][0]
        embeddings["positions"] = {"embedding": rows[np.arange(architecture.max_positions) % len(rows)]}
    if architecture.global_tokens:
        layers = {name: block | {"attention": _with_global(block["attention"])} for name, block in layers.items()}
    return params | {"encoder": params["encoder"] | {"embeddings": embeddings, "layers": layers}}


def _with_global(attention: Params) -> Params:
    return {GLOBAL_PREFIX + name: attention[name] for name in Projections._fields} | attention


def with_blocks(params: Params, blocks: list[int]) -> Params:
    layers = {str(new): params["encoder"]["layers"][str(old)] for new, old in enumerate(blocks)}
    return params | {"encoder": params["encoder"] | {"layers": layers}}
