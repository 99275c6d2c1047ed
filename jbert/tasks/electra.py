"""ELECTRA: a small generator fills the masks, and the model says of every token whether it was replaced.

The two share their embeddings, which are stored as the discriminator's. DeBERTa-v3 disentangles their gradients: the
generator then holds the tables, and the discriminator stores only what it adds to them, which starts at zero.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jbert.config import Architecture, Config, ElectraConfig
from jbert.models import sizes
from jbert.models.heads import Head, TwoLayerHead
from jbert.nn.dropout import split_key
from jbert.sharding import by_rows
from jbert.tasks.base.losses import class_stats, weighted
from jbert.tasks.base.task import Part, Setup
from jbert.tasks.mlm import Mlm, masked_model_flops
from jbert.types import Array, Batch, DropoutKey, Params, Stats

RTD_HEAD = Head("rtd", 1, TwoLayerHead)

_DISENTANGLED = ("tokens", "positions")  # the tables that DeBERTa-v3 shares


class Electra(Mlm):
    """Replaced-token detection. `network` is the discriminator."""

    name = "electra"
    config_type = ElectraConfig
    joins_others = False

    def __init__(self, config: ElectraConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        smaller = _smaller(self.network.architecture, config.generator_size or 1, config.generator_depth)
        self.generator = self.network.clone(architecture=smaller)
        self.network = self.network.clone(heads=(RTD_HEAD,))
        self.loss_weights = {**self.loss_weights, "rtd": config.rtd_weight}

    @classmethod
    def used_keys(cls, config: Config) -> set[str]:
        return super().used_keys(config) - {"pretrain.repeat_weight"}

    def heads(self) -> dict[str, nn.Module | Head]:
        """Return the generator's heads. It has no `repeat` head, as that would not train the discriminator."""
        return {name: head for name, head in super().heads().items() if name != "repeat"}

    def init(self, key: jax.Array) -> Params:
        generator = self._new_masked_model(self.generator, jax.random.fold_in(key, 1))
        params = self.network.new_params(key) | {"generator": generator}
        if self.config.disentangled_embeddings:
            return _with_embeddings(params, jax.tree.map(jnp.zeros_like, _tables(params)))
        embeddings = generator["encoder"].pop("embeddings")
        if "projection" in embeddings | _embeddings(params):  # the norm after it has each model's own width
            generator["encoder"]["embeddings"] = {
                name: embeddings[name] for name in embeddings.keys() & {"projection", "norm"}
            }
        return params

    def from_source(self, supplied: Params) -> Params:
        """Split the source's tables in two. A generator that comes without any starts from the model's."""
        if not (self.config.disentangled_embeddings and supplied):
            return supplied
        generator = supplied.get("generator", {})
        params = supplied | {"generator": _with_embeddings(generator, _tables(supplied) | _tables(generator))}
        return _combined(params, operator.sub)

    def corrupt(self, batch: Batch, key: jax.Array, step: Array | None) -> Batch:
        """Mask the batch and draw the generator's random numbers, so that its held-out samples are fixed too."""
        masked = super().corrupt(batch, key, step)
        quantiles = jax.random.uniform(jax.random.fold_in(key, 2**30), masked.targets["mlm"].shape)
        masked = masked._replace(noise={"quantiles": quantiles})
        return self.add_targets(masked, "rtd", batch.tokens.ids, batch.tokens.segment_ids > 0)

    def loss(self, params: Params, batch: Batch, key: DropoutKey | None) -> Stats:
        generator_key, discriminator_key = split_key(key, 2)
        generated = self.generator.logits(_generator_params(params), batch, generator_key)
        samples = _sample(jax.lax.stop_gradient(generated["mlm"]), batch.noise["quantiles"])
        # A slot with no target names a token that was not chosen, which gets its own id back.
        samples = jnp.where(batch.weights["mlm"] > 0, samples, batch.targets["mlm"])
        ids = jax.vmap(lambda row, positions, new: row.at[positions].set(new))(
            batch.tokens.ids, batch.target_positions["mlm"], samples
        )
        corrupted = batch.tokens._replace(ids=by_rows(ids))
        discriminator = self._discriminator_params(params | {"generator": jax.lax.stop_gradient(params["generator"])})
        logits = self.network.run(discriminator, corrupted, {"rtd": None}, discriminator_key).logits["rtd"][..., 0]
        is_replaced, weights = ids != batch.targets["rtd"], batch.weights["rtd"]
        return class_stats(generated, batch) | {
            "rtd_loss": weighted(optax.sigmoid_binary_cross_entropy(logits, is_replaced), weights),
            "rtd_accuracy": weighted((logits > 0) == is_replaced, weights),
            "replaced": weighted(is_replaced, weights),
        }

    def flops_per_token(self, seq_len: int) -> float:
        generator = masked_model_flops(self.generator, seq_len, self.config.mask_rate)
        return generator + sizes.encoder_flops_per_token(self.network.architecture, seq_len)

    def parts(self, params: Params) -> dict[str, Part]:
        discriminator, generator = self._discriminator_params(params), _generator_params(params)
        return {"discriminator": (self.network, discriminator), "generator": (self.generator, generator)}

    def describe(self) -> str:
        generator, config = self.generator.architecture, self.config
        text = f"replaced-token detection, after {super().describe()} by a generator of {generator.hidden}"
        if config.generator_depth != 1:
            text += f", {generator.layers} deep"
        return text + (", with gradient-disentangled embeddings" if config.disentangled_embeddings else "")

    def _discriminator_params(self, params: Params) -> Params:
        if self.config.disentangled_embeddings:
            params = _combined(params, operator.add)
        return {name: part for name, part in params.items() if name != "generator"}


def _smaller(model: Architecture, size: float, depth: float) -> Architecture:
    """Return an architecture with these shares of the model's heads, which keep their size, and of its layers."""
    heads = max(round(model.heads * size), 1)
    hidden, embedding_size = heads * model.hidden // model.heads, model.embedding_size or model.hidden
    return dataclasses.replace(
        model,
        layers=max(round(model.layers * depth), 1),
        heads=heads,
        hidden=hidden,
        feed_forward=model.inner_size * heads // model.heads,
        embedding_size=None if embedding_size == hidden else embedding_size,
    )


def _embeddings(params: Params) -> Params:
    return dict(params.get("encoder", {}).get("embeddings", {}))


def _tables(params: Params) -> Params:
    return {name: table for name, table in _embeddings(params).items() if name in _DISENTANGLED}


def _with_embeddings(params: Params, embeddings: Params) -> Params:
    return params | {"encoder": params.get("encoder", {}) | {"embeddings": _embeddings(params) | embeddings}}


def _combined(params: Params, combine: Callable[[Any, Any], Any]) -> Params:
    """Return the parameters with each of the discriminator's tables combined with the generator's."""
    return _with_embeddings(params, jax.tree.map(combine, _tables(params), _tables(params["generator"])))


def _generator_params(params: Params) -> Params:
    """Return the generator's parameters, with those of the discriminator's embeddings that it lacks."""
    generator, shared = params["generator"], _embeddings(params)
    if "projection" not in _embeddings(generator):  # it may be as narrow as the embeddings
        shared.pop("projection", None)
    return _with_embeddings(generator, shared | _embeddings(generator))


def _sample(logits: jax.Array, quantiles: Array) -> jax.Array:
    """Sample by the inverse cumulative distribution, which takes one random number for each target."""
    running = jnp.cumsum(jnp.exp(logits - logits.max(axis=-1, keepdims=True)), axis=-1)
    return (running[..., :-1] <= quantiles[..., None] * running[..., -1:]).sum(axis=-1)
