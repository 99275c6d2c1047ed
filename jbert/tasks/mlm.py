"""Masked language modelling, alone or with next-sentence or sentence-order prediction."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from jbert.config import Config, DistillConfig, MlmConfig
from jbert.data.corpus.store import Corpus
from jbert.data.rows.masking import Masker
from jbert.data.rows.packing import PackedRows
from jbert.models import sizes
from jbert.models.bert import MlmHead, NspHead
from jbert.models.derive import adapted
from jbert.models.heads import Head
from jbert.models.network import Network
from jbert.tasks.base.losses import class_stats
from jbert.tasks.base.pretrain import PretrainTask, loss_plot
from jbert.tasks.base.task import Part, Setup
from jbert.types import Batch, DropoutKey, Params, Stats

PAIR_HEADS = {
    "nsp": Head("nsp", 2, NspHead, pooled=True, output_name="seq_relationship_logits"),
    "sop": Head("sop", 2, NspHead, pooled=True, output_name="sop_logits"),
}


def mlm_head(vocab_size: int) -> Head:
    return Head("mlm", vocab_size, MlmHead)


class Mlm(PretrainTask):
    """BERT's pre-training. The other masked tasks build on it."""

    name = "mlm"
    term = "mlm"
    config_type: ClassVar[type] = MlmConfig
    special_tokens = ("pad", "cls", "sep", "mask")
    pipeline = "fill-mask"
    plot = loss_plot(term)
    joins_others = True

    def __init__(self, config: MlmConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        heads = [mlm_head(setup.vocab_size)]
        if config.pair_head:
            heads.append(PAIR_HEADS[config.pair_head])
        # Pre-training has no global tokens. Their projections start as copies of the others, in `parts`.
        architecture = dataclasses.replace(setup.architecture, global_tokens=False)
        self.network = Network(architecture, setup.vocab_size, tuple(heads), setup.compute)
        self.loss_weights = {"mlm": config.mlm_weight}
        self.logits_per_token = config.mask_rate * setup.vocab_size
        self._masker = Masker(self.config, setup.tokenizer, setup.log_frequencies)

    @classmethod
    def used_keys(cls, config: Config) -> set[str]:
        """Count the teacher's keys as used, since the student starts from its layers even if nothing is distilled."""
        teachers_keys = {f"pretrain.{key}" for key in vars(DistillConfig()) if config.pretrain.teacher}
        return super().used_keys(config) | teachers_keys

    @classmethod
    def pair_head(cls, config: Config) -> str | None:
        return config.pretrain.pair_head

    @classmethod
    def required_heads(cls, config: Config) -> list[str]:
        return ["mlm", config.pretrain.pair_head] if config.pretrain.pair_head else ["mlm"]

    def rows(self, corpus: Corpus, seq_len: int, seed: tuple[int, ...], code: str | None = None) -> PackedRows:
        return PackedRows(corpus, self.tokenizer, self.config, seq_len, seed)

    def init(self, key: jax.Array) -> Params:
        return self._new_masked_model(self.network, key)

    def _new_masked_model(self, network: Network, key: jax.Array) -> Params:
        params = network.new_params(key)
        if self.config.unigram_bias and self.setup.log_frequencies is not None:
            params["mlm"]["bias"] = jnp.asarray(self.setup.log_frequencies, jnp.float32)
        return params

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        return self._masker(batch, key)

    def logits(self, params: Params, batch: Batch, key: DropoutKey | None = None) -> dict[str, jax.Array]:
        return self.network.logits(params, batch, key)

    def loss(self, params: Params, batch: Batch, key: DropoutKey | None) -> Stats:
        return class_stats(self.logits(params, batch, key), batch)

    def flops_per_token(self, seq_len: int) -> float:
        return masked_model_flops(self.network, seq_len, self.config.mask_rate)

    def parts(self, params: Params) -> dict[str, Part]:
        architecture = self.setup.architecture
        return {"encoder": (self.network.clone(architecture=architecture), adapted(params, architecture))}

    def describe(self) -> str:
        config = self.config
        text = f"MLM on {config.mask_rate:.0%} of {self._masker.units}"
        if config.max_ngram > 1:
            text += f" in runs of up to {config.max_ngram}"
        if config.split_rate:
            text += f", with {config.split_rate:.0%} of examples in two segments"
        return f"{text}, and {config.pair_head.upper()}" if config.pair_head else text


def masked_model_flops(network: Network, seq_len: int, scored_share: float) -> float:
    head = sizes.vocabulary_flops(network.architecture, network.vocab_size)
    return sizes.encoder_flops_per_token(network.architecture, seq_len) + scored_share * head
