"""Fused attention, which never stores the square of scores. Query, key and value are [B, L, heads, head size]."""

import jax

from jbert.config import ModelConfig
from jbert.model.kernels import cudnn, flash, pallas_gpu, pallas_tpu, splash
from jbert.model.layers import compute_type
from jbert.model.masks import AttentionMask, Projections
from jbert.types import DropoutKey

# For `jax.checkpoint`: keep what a kernel's backward pass needs, so that its forward pass runs once.
save_residuals = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.save_only_these_names(flash.RESIDUALS), cudnn.is_forward_pass
)


def unsupported_reason(config: ModelConfig, platform: str, seq_len: int) -> str | None:
    """Why the config's kernel cannot run its recipe on this platform, and what would let it."""
    kernel, head_size = config.attention, config.hidden // config.heads
    if kernel in (None, "xla"):
        return None
    if kernel in ("splash", "pallas_tpu") and platform not in ("tpu", "cpu"):
        return "needs a TPU"
    if (kernel == "cudnn" and platform != "gpu") or (kernel == "pallas_gpu" and platform not in ("gpu", "cpu")):
        return "needs an NVIDIA GPU"
    if config.global_tokens:
        return "has no global tokens"
    if kernel in ("splash", "cudnn") and config.attention_dropout:
        return "has no attention dropout, and needs model.attention_dropout=0"
    if kernel == "splash":
        return f"needs lengths that are multiples of 128, not {seq_len}" if seq_len % 128 else None
    if head_size > 128:
        return f"needs a head size of at most 128, not {head_size}"
    if kernel == "pallas_tpu" and pallas_tpu.vmem_bytes(seq_len, compute_type(config)) > pallas_tpu.VMEM_BYTES:
        return f"cannot hold rows of {seq_len:,} in the chip's vector memory"
    if kernel == "cudnn":
        if config.precision != "bfloat16":
            return "needs model.precision=bfloat16"
        if head_size % 8:
            return f"needs a head size that is a multiple of 8, not {head_size}"
        if seq_len % 2:
            return f"needs even lengths, not {seq_len}"
    return None


def attend(
    config: ModelConfig, inputs: Projections, mask: AttentionMask, window: int, rng: DropoutKey | None
) -> jax.Array:
    """The context, by the config's kernel. cuDNN takes no window."""
    rate = 0 if rng is None else config.attention_dropout
    if config.attention in ("pallas_gpu", "pallas_tpu"):
        kernel = pallas_gpu.KERNEL if config.attention == "pallas_gpu" else pallas_tpu.KERNEL
        return flash.attend(kernel, inputs, mask, window, rate, rng)
    if rate:
        raise ValueError(f"{config.attention} attention has no dropout")
    return splash.attend(inputs, mask, window) if config.attention == "splash" else cudnn.attend(inputs, mask)
