"""T5's pre-training: spans are cut out of the source, and the decoder writes them."""

import numpy as np

from jbert.config import Config, SpanCorruptionConfig
from jbert.data.corpus.store import Corpus
from jbert.data.rows.span_corruption import CorruptedRows, span_counts
from jbert.errors import UserError
from jbert.models import sizes
from jbert.models.encoder_decoder import HEAD, encoder_decoder
from jbert.tasks.base.pretrain import PretrainTask, loss_plot
from jbert.tasks.base.task import T5, Setup
from jbert.tokenizer import Tokenizer
from jbert.tokenizer.markers import SENTINELS
from jbert.types import Batch, Stats


class SpanCorruption(PretrainTask):
    """An encoder-decoder's pre-training on plain text."""

    name, term = "span_corruption", HEAD
    config_type = SpanCorruptionConfig
    special_tokens = ("pad", "sep")
    pipeline = "text2text-generation"
    model_kinds = (T5,)
    key_advice = {"data.directions": "To train on pairs of texts, pass --config.pretrain.task=seq2seq."}
    plot = loss_plot(term)

    def __init__(self, config: SpanCorruptionConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.network = encoder_decoder(setup.architecture, setup.vocab_size, setup.compute)
        self.logits_per_token = setup.vocab_size * self._target_length(setup.seq_len) / setup.seq_len

    @classmethod
    def checked_tokenizer(cls, config: Config, tokenizer: Tokenizer) -> Tokenizer:
        if config.pretrain.mask_rate > 0.5:
            raise UserError("Spans that hide most of the text leave too little between them. Lower pretrain.mask_rate.")
        return super().checked_tokenizer(config, tokenizer).with_special(SENTINELS)

    def rows(self, corpus: Corpus, seq_len: int, seed: tuple[int, ...], code: str | None = None) -> CorruptedRows:
        return CorruptedRows(corpus, self.tokenizer, self.config, seq_len, seed)

    def unigram_stats(self, batch: Batch, log_frequencies: np.ndarray) -> Stats:
        """Return the unigram loss, in which the sentinels and the end token are free, as their order is fixed."""
        return super().unigram_stats(batch, log_frequencies * self.tokenizer.is_ordinary)

    def flops_per_token(self, seq_len: int) -> float:
        network, target_length = self.network, self._target_length(seq_len)
        return sizes.pair_flops_per_token(network.architecture, network.vocab_size, seq_len, target_length)

    def describe(self) -> str:
        config = self.config
        return f"span corruption: {config.mask_rate:.0%} of the tokens, in spans of about {config.mean_span:g}"

    def _target_length(self, seq_len: int) -> int:
        _, hidden, spans = span_counts(self.config, seq_len)
        return hidden + spans + 1
