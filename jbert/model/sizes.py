"""A model's size and cost by formula. XLA's own count of operations can be many times off."""

from jbert.config import ModelConfig

FLOPS_PER_WEIGHT = 6  # a multiplication and an addition, once forward and twice backward


def _layer_weights(config: ModelConfig) -> int:
    return 4 * config.hidden**2 + (2 + config.gated) * config.hidden * config.inner_size


def matrix_weights(config: ModelConfig, vocab_size: int) -> int:
    """All of an encoder's parameters but a few in a thousand."""
    rows = vocab_size + (0 if config.rotary_base else config.max_positions)
    return len(set(config.blocks)) * _layer_weights(config) + rows * (config.embedding_size or config.hidden)


def encoder_flops_per_token(config: ModelConfig, seq_len: int) -> int:
    """For training, with attention over the whole row or the whole window."""
    keys = sum(min(window or seq_len, seq_len) for window in config.layer_windows)
    return FLOPS_PER_WEIGHT * (config.layers * _layer_weights(config) + 2 * keys * config.hidden)


def vocabulary_flops(config: ModelConfig, vocab_size: int) -> int:
    """For training the MLM head at one position."""
    return FLOPS_PER_WEIGHT * (config.embedding_size or config.hidden) * (config.hidden + vocab_size)


def activation_bytes_per_token(config: ModelConfig, seq_len: int) -> int:
    """Roughly what the layers keep for the backward pass, on a device that holds all of their heads."""
    size, inner = 2 if config.precision == "bfloat16" else 4, (1 + config.gated) * config.inner_size
    layers = [size * (8 * config.hidden + inner + config.inner_size)] * config.layers
    if config.attention == "xla":
        keys = [min(3 * window // 2 or seq_len, seq_len) for window in config.layer_windows]
        # The weights in float32, their dropout mask, and what is left of them.
        layers = [own + (5 + size) * config.heads * count for own, count in zip(layers, keys, strict=True)]
    if config.remat == "off":
        return sum(layers)
    kept = config.hidden if config.remat == "full" else 7 * config.hidden + inner
    return config.layers * size * kept + 2 * max(layers)  # one layer is recomputed, and has its gradients
