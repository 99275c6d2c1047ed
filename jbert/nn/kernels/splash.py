"""JAX's splash attention for TPUs. It has no dropout."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jbert import sharding
from jbert.nn.kernels.flash import RESIDUALS
from jbert.nn.masks import Mask, Projections

_BLOCKS = (512, 256, 128)
_LONGEST_FUSED = 1024


def attend(inputs: Projections, mask: Mask) -> jax.Array:
    function = functools.partial(_attend, window=mask.window, causal=mask.causal)
    return sharding.on_each_device(function, inputs, mask.segment_ids)


def _attend(inputs: Projections, segment_ids: jax.Array, window: int, causal: bool) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, head_size = inputs.query.shape
    block = next(size for size in _BLOCKS if length % size == 0)
    # The fused backward pass keeps a gradient of the queries for each block of keys, which is square in the length.
    is_fused, square = length <= _LONGEST_FUSED, (length, length)
    backward: dict[str, Any] = (
        {"use_fused_bwd_kernel": True} if is_fused else {"block_q_dq": block, "block_kv_dq": block}
    )
    mask: splash.Mask = splash.CausalMask(square) if causal else splash.FullMask(square)
    if window:
        mask = splash.LocalMask(square, (window // 2, 0 if causal else window // 2), 0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(block, block, block_q_dkv=block, block_kv_dkv=block, **backward),
        residual_checkpoint_name=RESIDUALS,
        interpret=sharding.compiles_for_cpu(),
    )
    heads_first = functools.partial(jnp.swapaxes, axis1=1, axis2=2)
    scaled = inputs._replace(query=inputs.query * head_size**-0.5)  # splash does not scale the scores
    return heads_first(jax.vmap(kernel)(*map(heads_first, scaled), splash.SegmentIds(segment_ids, segment_ids)))
