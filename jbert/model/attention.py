"""Multi-head self-attention within each packed example."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jbert.config import ModelConfig
from jbert.model import kernels, windows
from jbert.model.dropout import dropout, split_key
from jbert.model.layers import dense, gather, product
from jbert.model.masks import AttentionMask, Projections, scores_of
from jbert.types import Array, DropoutKey

GLOBAL_PREFIX = "global_"


def attend(
    config: ModelConfig, inputs: Projections, mask: AttentionMask, window: int, rng: DropoutKey | None
) -> jax.Array:
    """The context, [B, L, heads, head size], by the config's kernel."""
    is_plain = config.attention in (None, "xla") or (config.attention == "cudnn" and window)
    if not is_plain:
        return kernels.attend(config, inputs, mask, window, rng)
    if windows.saves_work(window, mask):
        return windows.attend(config, inputs, mask, window, rng)
    return attend_plainly(config, inputs, mask.dense(window), rng)[0]


def attend_plainly(
    config: ModelConfig, inputs: Projections, allowed: Array, rng: DropoutKey | None
) -> tuple[jax.Array, jax.Array]:
    """The context, and the whole square of weights, [B, heads, L, L]."""
    weights = jax.nn.softmax(scores_of(config, "bqhd,bkhd->bhqk", inputs.query, inputs.key, allowed))
    return product(config, "bhqk,bkhd->bqhd", dropout(weights, config.attention_dropout, rng), inputs.value), weights


def rotary_frequencies(config: ModelConfig, window: int) -> np.ndarray:
    base, size = (window and config.window_rotary_base) or config.rotary_base, config.hidden // config.heads
    return 1 / np.float32(base) ** (np.arange(0, size, 2, dtype=np.float32) / size)


def _rotate(values: jax.Array, angles: jax.Array) -> jax.Array:
    first, second = jnp.split(values.astype(jnp.float32), 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(values.dtype)


class SelfAttention(nn.Module):
    config: ModelConfig
    window: int = 0
    with_weights: bool = False  # which no kernel and no window has at hand

    @nn.compact
    def __call__(
        self, hidden: jax.Array, mask: AttentionMask, rng: DropoutKey | None, wanted: Array | None = None
    ) -> tuple[jax.Array, jax.Array | None]:
        config, weights = self.config, None
        inputs = self._project(hidden, mask)
        global_inputs = self._project(hidden, mask, GLOBAL_PREFIX) if config.global_tokens else inputs
        if self.is_initializing():  # from rows of one token, which suit no kernel
            context = inputs.value
        elif self.with_weights:
            context, weights = attend_plainly(config, inputs, mask.dense(self.window), rng)
        else:
            context = attend(config, inputs, mask, self.window, rng)

        if mask.is_global is not None and not self.is_initializing():
            global_rng = split_key(rng, 1)[0]
            if windows.saves_work(self.window, mask) and not self.with_weights:
                overview = windows.attend_from_global(config, global_inputs, mask, global_rng)
            else:
                overview, global_weights = attend_plainly(config, global_inputs, mask.dense(0), global_rng)
                if weights is not None:
                    weights = jnp.where(mask.is_global[:, None, :, None], global_weights, weights)
            context = jnp.where(mask.is_global[..., None, None], overview, context)
        output = dense(config, config.hidden, "output", "attention", ends_branch=True)
        return output(gather(context.reshape(hidden.shape), wanted)), weights

    def _project(self, hidden: jax.Array, mask: AttentionMask, prefix: str = "") -> Projections:
        config = self.config
        query, key, value = (
            dense(config, config.hidden, prefix + name, "attention")(hidden).reshape(
                *hidden.shape[:2], config.heads, -1
            )
            for name in Projections._fields
        )
        if config.rotary_base:
            angles = jnp.asarray(mask.positions)[..., None, None] * rotary_frequencies(config, self.window)
            query, key = _rotate(query, angles), _rotate(key, angles)
        return Projections(query, key, value)
