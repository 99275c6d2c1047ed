"""An encoder with its heads: the module that every task trains and every loaded model runs."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jbert.config import ModelConfig
from jbert.model.dropout import dropout, split_key
from jbert.model.encoder import Encoder
from jbert.model.heads import ClassHead, LayerMix, MaskedTokenHead, ReplacedTokenHead
from jbert.model.layers import gather
from jbert.model.masks import global_tokens
from jbert.sharding import by_rows
from jbert.types import Array, Batch, DropoutKey, Params

POOLED_HEADS = ("nsp", "sop", "classify", "choice")  # one answer for each sequence; the others, for each token
_WITH_DROPOUT = ("classify", "choice", "tag")
_OUTPUT_NAMES = {"nsp": "seq_relationship_logits", "sop": "sop_logits"}
_OWN_MODULES = {"mlm": MaskedTokenHead, "rtd": ReplacedTokenHead}


class Network(nn.Module):
    config: ModelConfig
    vocab_size: int
    heads: tuple[tuple[str, int], ...] = ()  # each name with its number of outputs
    has_pooler: bool = False  # even if no head needs one
    feature_layers: tuple[int, ...] = ()  # the heads read a learnt mix of these, in place of the last layer
    separator_id: int = -1  # by which a model with global tokens finds a question or a choice

    def setup(self) -> None:
        self.encoder = Encoder(self.config, self.vocab_size)
        self.mix = LayerMix(self.feature_layers)
        for name, outputs in self.heads:
            head = _OWN_MODULES[name](self.config) if name in _OWN_MODULES else ClassHead(self.config, outputs)
            setattr(self, name, head)

    def __call__(
        self,
        input_ids: Array,
        attention_mask: Array | None = None,
        token_type_ids: Array | None = None,
        dropout_key: jax.Array | None = None,
        global_attention_mask: Array | None = None,
    ) -> dict[str, jax.Array]:
        """Outputs under Transformers' names, for padded rows of one sequence each. No key means no dropout."""
        ids = jnp.asarray(input_ids)
        batch = Batch(
            ids,
            jnp.zeros_like(ids) if token_type_ids is None else token_type_ids,
            jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape),
            jnp.ones_like(ids) if attention_mask is None else attention_mask,
            *({}, {}, {}),
        )
        is_global = self.global_tokens(batch)
        if global_attention_mask is not None:
            is_global = jnp.asarray((global_attention_mask > 0) & (batch.segment_ids > 0))
        hidden = self._features(batch, dropout_key, is_global)
        pooled = self._pooled(hidden, batch, jnp.zeros_like(ids[:, :1]))[:, 0]
        outputs = {"last_hidden_state": hidden}
        if self.pools:
            outputs["pooler_output"] = self.encoder.pooler(pooled)
        for name, _ in self.heads:
            outputs[output_name(name)] = self._head(name, pooled if name in POOLED_HEADS else hidden, dropout_key)
        return outputs

    def at_targets(self, batch: Batch, key: DropoutKey | None = None) -> tuple[jax.Array, dict[str, jax.Array]]:
        """For packed rows, the last hidden states, and the logits at the batch's target positions for each head."""
        hidden, logits = self._features(batch, key, self.global_tokens(batch)), {}
        for name, positions in batch.target_positions.items():
            chosen = self._pooled(hidden, batch, positions) if name in POOLED_HEADS else gather(hidden, positions)
            logits[name] = by_rows(self._head(name, chosen, key))
        return hidden, logits

    def only_at_targets(self, batch: Batch, key: DropoutKey | None = None) -> dict[str, jax.Array]:
        """The same logits. Where it can, this spares most of the last layer's work at the other positions."""
        names, parts = zip(*batch.target_positions.items(), strict=True)
        wanted = jnp.concatenate(parts, axis=1)
        reads_all = self.config.pooling == "mean" and any(name in POOLED_HEADS for name in names)
        # Under a scan, a last layer of its own would have to be compiled as well, to save 3% of a deep model's work.
        if reads_all or self.config.scan or self.feature_layers or wanted.shape[1] >= batch.ids.shape[1]:
            return self.at_targets(batch, key)[1]
        hidden = self.encoder(batch, key, self.global_tokens(batch), wanted=wanted).hidden
        chosen = jnp.split(hidden, np.cumsum([part.shape[1] for part in parts[:-1]], dtype=int), axis=1)
        return {name: by_rows(self._head(name, own, key)) for name, own in zip(names, chosen, strict=True)}

    @nn.nowrap
    def global_tokens(self, batch: Batch) -> jax.Array | None:
        if not (self.config.global_tokens and self.heads):
            return None
        return global_tokens(self.heads[0][0], batch.ids, batch.positions, batch.segment_ids, self.separator_id)

    @property
    def pools(self) -> bool:
        return self.has_pooler or any(name in POOLED_HEADS for name, _ in self.heads)

    @nn.nowrap
    def new_params(self, key: jax.Array) -> Params:
        return dict(self.init(key, np.zeros((1, 1), np.int32))["params"])

    @nn.nowrap
    def shapes(self) -> Params:
        return dict(jax.eval_shape(self.new_params, jax.random.key(0)))

    @nn.nowrap
    def run(
        self, params: Params, batch: Batch, key: DropoutKey | None = None
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        outputs: Any = self.apply({"params": params}, batch, key, method="at_targets")
        return outputs

    @nn.nowrap
    def logits(self, params: Params, batch: Batch, key: DropoutKey | None = None) -> dict[str, jax.Array]:
        logits: Any = self.apply({"params": params}, batch, key, method="only_at_targets")
        return logits

    def _features(self, batch: Batch, key: DropoutKey | None, is_global: jax.Array | None) -> jax.Array:
        if not self.feature_layers:
            return self.encoder(batch, key, is_global).hidden
        layers = self.encoder(batch, None, is_global, all_layers=True).layers
        assert layers is not None
        return self.mix(layers)

    def _pooled(self, hidden: jax.Array, batch: Batch, openings: Array) -> jax.Array:
        """[B, T, H], for the examples that open at these positions."""
        if self.config.pooling == "cls":
            return gather(hidden, openings)
        own = jnp.take_along_axis(batch.segment_ids, openings, axis=1)[..., None] == batch.segment_ids[:, None]
        return jnp.matmul(own / own.sum(axis=-1, keepdims=True), hidden, precision="highest")

    def _head(self, name: str, hidden: jax.Array, key: DropoutKey | None) -> jax.Array:
        head = getattr(self, name)
        if name in POOLED_HEADS or self.config.head_block:
            hidden = self.encoder.pooler(hidden)
        if name == "mlm":
            return head(hidden, self.encoder.embeddings.tokens.embedding)
        return head(dropout(hidden, self.config.dropout * (name in _WITH_DROPOUT), split_key(key, 3)[2]))


def output_name(head: str) -> str:
    return _OUTPUT_NAMES.get(head, "logits")
