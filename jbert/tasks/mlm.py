"""Masked language modelling, alone or with next-sentence prediction, sentence-order prediction or repeat detection."""

import dataclasses
from typing import ClassVar

import flax.linen as nn
import jax

from jbert.config import Config, DistillConfig, MlmConfig
from jbert.data.corpus.store import Corpus
from jbert.data.rows.masking import Masker
from jbert.data.rows.packing import PackedRows
from jbert.data.rows.repeats import repeat_targets
from jbert.models import sizes
from jbert.models.bert import MlmHead, NspHead
from jbert.models.derive import adapted
from jbert.models.heads import Head
from jbert.models.network import Network
from jbert.storage import in_memory
from jbert.tasks.base.pretrain import PretrainTask, loss_plot
from jbert.tasks.base.task import Part, Setup
from jbert.training.records import Plot
from jbert.types import Array, Batch, DropoutKey, Params

PAIR_HEADS = {
    "nsp": Head("nsp", 2, NspHead, pooled=True, output_name="seq_relationship_logits"),
    "sop": Head("sop", 2, NspHead, pooled=True, output_name="sop_logits"),
}
REPEAT_HEAD = Head("repeat", 2, output_name="repeat_logits")


def mlm_head(vocab_size: int) -> Head:
    return Head("mlm", vocab_size, MlmHead)


class Mlm(PretrainTask):
    """BERT's pre-training, on which the other objectives for encoders build. It is public as `jbert.Objective`.

    A subclass replaces or extends any of `heads`, `corrupt` and `loss`, and may set `loss_weights`.
    """

    name = "mlm"
    term = "mlm"
    config_type: ClassVar[type] = MlmConfig
    special_tokens = ("pad", "cls", "sep", "mask")
    pipeline = "fill-mask"
    joins_others = True

    def __init__(self, config: MlmConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        # Pre-training has no global tokens. Their projections start as copies of the others, in `parts`.
        self.network = self.network.clone(architecture=dataclasses.replace(setup.architecture, global_tokens=False))
        self._head_names = self.network.head_names
        self.loss_weights = {"mlm": config.mlm_weight, "repeat": config.repeat_weight, **self.loss_weights}
        self.plot = loss_plot("mlm") if "mlm" in self._head_names else Plot()
        shares = {"mlm": config.mask_rate, "nsp": 0, "sop": 0}  # of the positions, at which each head answers
        self.logits_per_token = sum(shares.get(head.name, 1) * head.outputs for head in self.network.heads)
        self._masker = Masker(self.config, setup.tokenizer, setup.log_frequencies)

    def heads(self) -> dict[str, nn.Module | Head]:
        """Return the head `mlm`, and `nsp`, `sop` or `repeat` if the config asks for it."""
        pair_heads = {name: head for name, head in PAIR_HEADS.items() if name == self.config.pair_head}
        repeat_heads = {"repeat": REPEAT_HEAD} if self.config.repeat_weight else {}
        return {"mlm": mlm_head(self.setup.vocab_size), **pair_heads, **repeat_heads}

    def corrupt(self, batch: Batch, key: jax.Array, step: Array | None) -> Batch:
        """Mask the batch as the config says, and add the targets of `mlm` and of any `repeat` head."""
        masked = self._masker(batch, key, step)
        if REPEAT_HEAD not in self.network.heads:
            return masked
        return self.add_targets(masked, "repeat", *repeat_targets(masked.tokens, self.tokenizer))

    def logits(self, params: Params, batch: Batch, key: DropoutKey | None = None) -> dict[str, jax.Array]:
        """Run the model, and return each head's logits, [rows, positions, outputs], at its targets or everywhere."""
        everywhere = {head.name: None for head in self.network.heads if not head.pooled}
        positions = {name: at for name, at in batch.target_positions.items() if name in self.network.head_names}
        return self.network.run(params, batch.tokens, everywhere | positions, key).logits

    @classmethod
    def used_keys(cls, config: Config) -> set[str]:
        """Count the teacher's keys as used, since the student starts from its layers even if nothing is distilled."""
        teachers_keys = {f"pretrain.{key}" for key in vars(DistillConfig()) if config.pretrain.teacher}
        return super().used_keys(config) | teachers_keys

    @classmethod
    def check_config(cls, config: Config) -> None:
        super().check_config(config)
        if str(config.pretrain.task).startswith(in_memory.PREFIX):
            in_memory.require(str(config.pretrain.task), "objective")
        if config.pretrain.masking:
            in_memory.require(config.pretrain.masking, "masking")

    @classmethod
    def pair_head(cls, config: Config) -> str | None:
        return config.pretrain.pair_head

    def rows(self, corpus: Corpus, seq_len: int, seed: tuple[int, ...], code: str | None = None) -> PackedRows:
        config = self.config
        if config.pair_head not in self._head_names:
            config = dataclasses.replace(config, nsp=False, sop=False)
        return PackedRows(corpus, self.tokenizer, config, seq_len, seed)

    def init(self, key: jax.Array) -> Params:
        return self._new_masked_model(self.network, key)

    def _new_masked_model(self, network: Network, key: jax.Array) -> Params:
        params = network.new_params(key)
        if self.config.unigram_bias and self.setup.log_frequencies is not None and "bias" in params.get("mlm", {}):
            params["mlm"]["bias"] = self.log_frequencies
        return params

    def flops_per_token(self, seq_len: int) -> float:
        return masked_model_flops(self.network, seq_len, self.config.mask_rate if "mlm" in self._head_names else 0)

    def parts(self, params: Params) -> dict[str, Part]:
        """Return the model without the `repeat` head, which only training needs and Transformers does not have."""
        architecture, heads = self.setup.architecture, self.network.heads
        if REPEAT_HEAD in heads:
            heads = tuple(head for head in heads if head != REPEAT_HEAD)
            params = {name: part for name, part in params.items() if name != "repeat"}
        return {"encoder": (self.network.clone(architecture=architecture, heads=heads), adapted(params, architecture))}

    def describe(self) -> str:
        config = self.config
        rule = f" (masked by the rule `{in_memory.name_of(in_memory.find(config.masking))}`)" if config.masking else ""
        if not type(self).__module__.startswith("jbert."):  # a user's objective, which need not mask at all
            return f"{type(self).__name__}, with the heads {', '.join(self._head_names)}{rule}"
        text = f"MLM on {config.mask_rate:.0%} of {self._masker.units}{rule}"
        if config.max_ngram > 1:
            text += f" in runs of up to {config.max_ngram}"
        if config.split_rate:
            text += f", with {config.split_rate:.0%} of examples in two segments"
        if config.pair_head:
            text += f", and {config.pair_head.upper()}"
        return f"{text}, and repeat detection" if REPEAT_HEAD in self.network.heads else text


def masked_model_flops(network: Network, seq_len: int, scored_share: float) -> float:
    head = sizes.vocabulary_flops(network.architecture, network.vocab_size)
    return sizes.encoder_flops_per_token(network.architecture, seq_len) + scored_share * head
