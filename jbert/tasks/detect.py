"""Replaced-token detection: a small generator fills the masks, and the model says of every token if it was replaced."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from jbert.config import ModelConfig, PretrainConfig
from jbert.model import sizes
from jbert.model.dropout import split_key
from jbert.model.network import Network
from jbert.sharding import by_rows
from jbert.tasks.pretrain import Part, PretrainTask, class_stats, everywhere, masked_model_flops, weighted
from jbert.tokenizer import Tokenizer
from jbert.types import Array, Batch, DropoutKey, Params, Stats


class DetectTask(PretrainTask):
    def __init__(self, model: ModelConfig, config: PretrainConfig, tokenizer: Tokenizer) -> None:
        super().__init__(model, config, tokenizer)
        self.generator = self.network.clone(config=_narrowed(model, config.generator_size or 1))
        self.network = Network(model, tokenizer.size, (("rtd", 1),))
        self.loss_weights = {**self.loss_weights, "rtd": config.rtd_weight}

    def describe(self) -> str:
        return f"replaced-token detection, after {super().describe()} by a generator of {self.generator.config.hidden}"

    def flops_per_token(self, seq_len: int) -> float:
        generator = masked_model_flops(self.generator, seq_len, self.config.mask_rate)
        return generator + sizes.encoder_flops_per_token(self.network.config, seq_len)

    def init(self, key: jax.Array) -> Params:
        generator = self._new_masked_model(self.generator, jax.random.fold_in(key, 1))
        del generator["encoder"]["embeddings"]
        return self.network.new_params(key) | {"generator": generator}

    def parts(self, params: Params, model: ModelConfig) -> dict[str, Part]:
        own = {name: part for name, part in params.items() if name != "generator"}
        return {"discriminator": (self.network, own), "generator": (self.generator, _generator_params(params))}

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        """The generator's samples are drawn here, as quantiles, so that held-out ones are fixed like the masks."""
        masked = super().prepare(batch, key)
        quantiles = jax.random.uniform(jax.random.fold_in(key, 2**30), masked.targets["mlm"].shape)
        return masked._replace(
            targets=masked.targets | {"rtd": batch.ids, "quantiles": quantiles},
            weights=masked.weights | {"rtd": (batch.segment_ids > 0).astype(jnp.float32)},
        )

    def loss(self, params: Params, batch: Batch, key: DropoutKey | None) -> Stats:
        generator_key, own_key = split_key(key, 2)
        guesses = self.generator.logits(_generator_params(params), batch, generator_key)
        samples = _sample(jax.lax.stop_gradient(guesses["mlm"]), batch.targets["quantiles"])
        # A slot with no target names a token that was not chosen, which gets its own id back.
        samples = jnp.where(batch.weights["mlm"] > 0, samples, batch.targets["mlm"])
        ids = jax.vmap(lambda row, at, new: row.at[at].set(new))(batch.ids, batch.target_positions["mlm"], samples)
        shown = batch._replace(ids=by_rows(ids), target_positions={"rtd": everywhere(batch)})
        logits = self.network.logits(params, shown, own_key)["rtd"][..., 0]
        is_replaced, weights = ids != batch.targets["rtd"], batch.weights["rtd"]
        return class_stats(guesses, batch) | {
            "rtd_loss": weighted(optax.sigmoid_binary_cross_entropy(logits, is_replaced), weights),
            "rtd_accuracy": weighted((logits > 0) == is_replaced, weights),
            "replaced": weighted(is_replaced, weights),
        }


def _narrowed(model: ModelConfig, size: float) -> ModelConfig:
    """As deep as the model, with fewer heads of the same size."""
    heads = max(round(model.heads * size), 1)
    hidden, embedding_size = heads * model.hidden // model.heads, model.embedding_size or model.hidden
    return dataclasses.replace(
        model,
        heads=heads,
        hidden=hidden,
        feed_forward=model.inner_size * heads // model.heads,
        embedding_size=None if embedding_size == hidden else embedding_size,
    )


def _generator_params(params: Params) -> Params:
    own = params["generator"]
    return own | {"encoder": own["encoder"] | {"embeddings": params["encoder"]["embeddings"]}}


def _sample(logits: jax.Array, quantiles: Array) -> jax.Array:
    """By the inverse of the cumulative distribution: one random number for each target, not one for each piece."""
    running = jnp.cumsum(jnp.exp(logits - logits.max(axis=-1, keepdims=True)), axis=-1)
    return (running[..., :-1] <= quantiles[..., None] * running[..., -1:]).sum(axis=-1)
