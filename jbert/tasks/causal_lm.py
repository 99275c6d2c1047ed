"""Causal language modelling: each token is predicted from those before it."""

import shlex
from collections.abc import Mapping
from typing import Any

from jbert.config import Config, NoKeys
from jbert.data.corpus.store import Corpus
from jbert.data.rows.causal import CausalRows
from jbert.models import sizes
from jbert.models.heads import lm_head
from jbert.models.network import Network
from jbert.tasks.base.losses import class_stats
from jbert.tasks.base.pretrain import PretrainTask, loss_plot
from jbert.tasks.base.task import DECODER, Setup
from jbert.types import Batch, DropoutKey, Params, Stats


class CausalLm(PretrainTask):
    """A decoder's pre-training."""

    name = term = "lm"
    other_keys = (*PretrainTask.other_keys, "data.control_codes", "data.codes", "data.code_field")
    model_kinds = (DECODER,)
    predicts_ends = True
    pipeline = "text-generation"
    plot = loss_plot(term)

    def __init__(self, config: NoKeys, setup: Setup) -> None:
        super().__init__(config, setup)
        self.network = Network(setup.architecture, setup.vocab_size, (lm_head(setup.vocab_size),), setup.compute)
        self.logits_per_token = setup.vocab_size

    def rows(self, corpus: Corpus, seq_len: int, seed: tuple[int, ...], code: str | None = None) -> CausalRows:
        return CausalRows(corpus, self.tokenizer, seq_len, seed, code)

    def loss(self, params: Params, batch: Batch, key: DropoutKey | None) -> Stats:
        return class_stats(self.network.run(params, batch.tokens, {"lm": None}, key).logits, batch)

    def flops_per_token(self, seq_len: int) -> float:
        architecture = self.network.architecture
        return sizes.encoder_flops_per_token(architecture, seq_len) + sizes.lm_flops(
            architecture, self.network.vocab_size
        )

    def describe(self) -> str:
        return "the next token"

    def usage(self, model: str, config: Config, inputs: Mapping[str, Any]) -> dict[str, str]:
        code = f" --code={shlex.quote(config.data.codes[0])}" if config.data.codes else ""
        return {"Generate": f"generate --model={model} --input=FILE --output=texts.jsonl{code}"}
