"""What sits on top of the encoder. Every head returns float32."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbert.nn.layers import Dense, ModelPart, activate, affine, product
from jbert.nn.masks import GlobalTokens


class Pooler(ModelPart):
    """What the heads that classify a whole example start with. Under `head_block`, it has a norm and serves all."""

    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        architecture = self.architecture
        hidden = self.make_dense(architecture.hidden, "dense", "head")(hidden).astype(jnp.float32)
        hidden = activate(architecture.pooler_activation, hidden)
        return self.make_norm("norm")(hidden).astype(jnp.float32) if architecture.head_block else hidden


class HeadModule(ModelPart):
    """Hidden states, [B, T, H], to logits, [B, T, outputs]."""

    outputs: int


class LinearHead(HeadModule):
    """One dense layer."""

    @nn.compact
    def __call__(self, hidden: jax.Array, token_embeddings: jax.Array) -> jax.Array:
        return self.make_dense(self.outputs, "dense")(hidden).astype(jnp.float32)


class LabelHead(HeadModule):
    """One dense layer, which in a decoder has no bias, as in Transformers."""

    @nn.compact
    def __call__(self, hidden: jax.Array, token_embeddings: jax.Array) -> jax.Array:
        architecture = self.architecture
        dense = Dense(
            self.compute.precision, self.outputs, not architecture.causal, architecture.init_std, name="dense"
        )
        return dense(hidden).astype(jnp.float32)


class TwoLayerHead(HeadModule):
    """A hidden layer and a dense one, as in ELECTRA's discriminator."""

    @nn.compact
    def __call__(self, hidden: jax.Array, token_embeddings: jax.Array) -> jax.Array:
        hidden = activate(self.architecture.activation, self.make_dense(self.architecture.hidden, "hidden")(hidden))
        return self.make_dense(self.outputs, "dense")(hidden).astype(jnp.float32)


class LmHead(HeadModule):
    """Scores the vocabulary with the matrix that embeds it, unless it has its own."""

    @nn.compact
    def __call__(self, hidden: jax.Array, token_embeddings: jax.Array) -> jax.Array:
        architecture, hidden = self.architecture, self.transform(hidden, token_embeddings.shape[1])
        if not architecture.tie_embeddings:
            init = nn.initializers.truncated_normal(architecture.init_std)
            token_embeddings = nn.Embed(self.outputs, hidden.shape[-1], embedding_init=init, name="decoder").embedding
        has_bias = "vocabulary" in architecture.biases
        bias = self.param("bias", nn.initializers.zeros, (self.outputs,)) if has_bias else None
        bias = None if bias is None else jnp.pad(bias, (0, len(token_embeddings) - self.outputs))  # as the table is
        if hidden.shape[:2] == (1, 1):  # one text's next token, for which a CPU reads the table faster this way round
            logits = product(self.compute.precision, "vh,h->v", token_embeddings, hidden[0, 0])[None, None]
            logits = logits if bias is None else logits + bias
        else:
            logits = affine(self.compute.precision, hidden, token_embeddings.T, bias, "float32")
        return logits[..., : self.outputs]

    def transform(self, hidden: jax.Array, size: int) -> jax.Array:
        return hidden


class VocabularyHead(LmHead):
    """The same after a dense layer and a norm, as in BERT."""

    def transform(self, hidden: jax.Array, size: int) -> jax.Array:
        architecture = self.architecture
        if architecture.head_block:
            return hidden
        hidden = self.make_dense(size, "dense", "head")(hidden)
        return self.make_norm("norm")(activate(architecture.mlm_activation or architecture.activation, hidden))


class CustomHead(HeadModule):
    """A user's Flax module, from [examples, H] to [examples, outputs]."""

    module: nn.Module

    def __call__(self, hidden: jax.Array, token_embeddings: jax.Array) -> jax.Array:
        logits = self.module(hidden.reshape(-1, hidden.shape[-1]))
        return jnp.asarray(logits, jnp.float32).reshape(*hidden.shape[:2], self.outputs)


class Head(NamedTuple):
    """How a task describes its head to the network."""

    name: str  # of its parameters, its targets and its term of the loss
    outputs: int
    module: Callable[..., HeadModule] = LinearHead
    pooled: bool = False  # it answers once for each example, through the pooler, and not for each token
    dropout: bool = False  # on its inputs
    output_name: str = "logits"  # in Transformers
    global_tokens: GlobalTokens | None = None  # in a model that has them


def lm_head(vocab_size: int, name: str = "lm") -> Head:
    return Head(name, vocab_size, LmHead)


def custom_head(name: str, module: nn.Module, hidden: int) -> Head:
    """It answers once for each example."""
    logits, _ = jax.eval_shape(module.init_with_output, jax.random.key(0), jnp.zeros((1, hidden)))
    wrapped = functools.partial(CustomHead, module=module)
    return Head(name, logits.size, wrapped, pooled=True, dropout=True, global_tokens="first_token")


class ScalarMix(nn.Module):
    """A learnt, weighted mean of some layers."""

    layers: tuple[int, ...]

    @nn.compact
    def __call__(self, every_layer: jax.Array) -> jax.Array:
        shares = jax.nn.softmax(self.param("logits", nn.initializers.zeros, (len(self.layers),)))
        return jnp.asarray(sum(share * every_layer[layer] for share, layer in zip(shares, self.layers, strict=True)))
