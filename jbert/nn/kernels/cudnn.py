"""cuDNN's attention for NVIDIA GPUs.

Its dropout is never used: JAX fixes the seed at compile time and counts calls on the host, so scanned layers would be
differentiated with each other's masks.
"""

import functools
from typing import Any

import jax

from jbert import sharding
from jbert.nn.masks import Mask, Projections

_FORWARD_PRIMITIVE = "dot_product_attention_fwd_wrapper"  # private to JAX, and pinned by a test


def attend(inputs: Projections, mask: Mask) -> jax.Array:
    return sharding.on_each_device(functools.partial(_attend, causal=mask.causal), inputs, mask.segment_ids)


def _attend(inputs: Projections, segment_ids: jax.Array, causal: bool) -> jax.Array:
    allowed = Mask(segment_ids, causal=causal).dense()
    return jax.nn.dot_product_attention(*inputs, mask=allowed, implementation="cudnn")


def is_forward_pass(primitive: Any, *_: Any, **__: Any) -> bool:
    """Tell `jax.checkpoint` to keep this call's residuals. They are made inside JAX, where they cannot be named."""
    return bool(primitive.name == _FORWARD_PRIMITIVE)
