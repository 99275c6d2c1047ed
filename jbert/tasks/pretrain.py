"""Masked language modelling, alone or with a judgement of sentence pairs. The other objectives build on it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jbert.config import ModelConfig, PretrainConfig
from jbert.data.masking import Masker
from jbert.model import sizes
from jbert.model.derive import adapted
from jbert.model.network import Network
from jbert.tokenizer import Tokenizer
from jbert.types import Array, Batch, DropoutKey, Params, Stat, Stats

Part = tuple[Network, Params]


def without_global_tokens(model: ModelConfig) -> ModelConfig:
    """Pre-training has none. Their projections start as copies of the others when the model is used."""
    return dataclasses.replace(model, global_tokens=False)


class PretrainTask:
    def __init__(self, model: ModelConfig, config: PretrainConfig, tokenizer: Tokenizer) -> None:
        self.config, self._masker = config, Masker(config, tokenizer)
        heads = (("mlm", tokenizer.size), *([(config.pair_head, 2)] if config.pair_head else []))
        self.network = Network(without_global_tokens(model), tokenizer.size, heads)
        self.frozen: Params = {}
        self.loss_weights: Mapping[str, float] = {"mlm": config.mlm_weight}
        self.first_bias: Array | None = None  # of the vocabulary's logits, if it is not to start at zero

    def describe(self) -> str:
        config = self.config
        units = "whole words" if config.whole_word else "pieces"
        runs = f" in runs of up to {config.max_ngram}" * (config.max_ngram > 1)
        pairs = f", and {config.pair_head.upper()}" if config.pair_head else ""
        return f"MLM on {config.mask_rate:.0%} of {units}{runs}{pairs}"

    def flops_per_token(self, seq_len: int) -> float:
        return masked_model_flops(self.network, seq_len, self.config.mask_rate)

    def init(self, key: jax.Array) -> Params:
        return self._new_masked_model(self.network, key)

    def _new_masked_model(self, network: Network, key: jax.Array) -> Params:
        params = network.new_params(key)
        if self.first_bias is not None:
            params["mlm"]["bias"] = jnp.asarray(self.first_bias, jnp.float32)
        return params

    def parts(self, params: Params, model: ModelConfig) -> dict[str, Part]:
        """The models that a run yields, by name and with the main one first. `model` is the shape in its config."""
        return {"encoder": (self.network.clone(config=model), adapted(params, model))}

    def rate_scales(self, params: Params) -> Any:
        return jax.tree.map(lambda _: 1.0, params)

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        return self._masker(batch, key)

    def logits(self, params: Params, batch: Batch, key: DropoutKey | None = None) -> dict[str, jax.Array]:
        return self.network.logits(params, batch, key)

    def loss(self, params: Params, batch: Batch, key: DropoutKey | None) -> Stats:
        return class_stats(self.logits(params, batch, key), batch)


def masked_model_flops(network: Network, seq_len: int, scored_share: float) -> float:
    head = sizes.vocabulary_flops(network.config, network.vocab_size)
    return sizes.encoder_flops_per_token(network.config, seq_len) + scored_share * head


def class_stats(logits: Mapping[str, jax.Array], batch: Batch) -> Stats:
    stats = {}
    for term, own in logits.items():
        losses, correct = _cross_entropy(own, batch.targets[term])
        stats[f"{term}_loss"] = weighted(losses, batch.weights[term])
        stats[f"{term}_accuracy"] = weighted(correct, batch.weights[term])
    return stats


def weighted(values: jax.Array, weights: Array) -> Stat:
    return Stat((values * weights).sum(), weights.sum())


def everywhere(batch: Batch) -> jax.Array:
    """Target positions that name every position."""
    return jnp.broadcast_to(jnp.arange(batch.ids.shape[1]), batch.ids.shape)


def _cross_entropy(logits: jax.Array, targets: Array) -> tuple[jax.Array, jax.Array]:
    """Each target's loss, and whether it has the top score. The maximum serves both, which saves an argmax."""
    top = jax.lax.stop_gradient(logits.max(axis=-1))
    at_target = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    return jnp.log(jnp.exp(logits - top[..., None]).sum(axis=-1)) + (top - at_target), at_target == top
