"""XLNet's rows: pairs with [CLS] at their end, and beside each row the text that leads up to it."""

import numpy as np

from jbert.config import MlmConfig, PermutationConfig
from jbert.data.corpus.store import Corpus
from jbert.data.rows.packing import PackedRows
from jbert.tokenizer import Tokenizer
from jbert.types import TEXT, Batch, Tokens


class RowsWithMemory:
    """Rows of pairs. Half of the second texts come from elsewhere, as in BERT, but no head predicts which."""

    def __init__(
        self, corpus: Corpus, tokenizer: Tokenizer, config: PermutationConfig, seq_len: int, seed: tuple[int, ...]
    ) -> None:
        self._corpus, self._tokenizer, self._memory = corpus, tokenizer, config.memory
        self._pairs = PackedRows(corpus, tokenizer, MlmConfig(nsp=True, short_rate=config.short_rate), seq_len, seed)
        self.circle, self.rows_per_epoch = self._pairs.circle, self._pairs.rows_per_epoch

    def __call__(self, rows: np.ndarray) -> Batch:
        examples = self._pairs.examples(rows)
        tokens = self._with_cls_last(self._pairs.packed(examples).tokens)
        return Batch({TEXT: tokens}, {}, {}, {}, memory=self._before(examples.a_start[:, 0]) if self._memory else None)

    def _with_cls_last(self, tokens: Tokens) -> Tokens:
        following = Tokens(*(np.pad(rows[:, 1:], [(0, 0), (0, 1)]) for rows in tokens))
        is_real = tokens.segment_ids > 0
        is_last = is_real & (following.segment_ids != tokens.segment_ids)
        ids = np.where(is_last, self._tokenizer.cls_id, np.where(is_real, following.ids, tokens.ids))
        type_ids = np.where(is_last, 2 * self._tokenizer.has_type_ids, following.type_ids)
        return tokens._replace(ids=ids.astype(np.int32), type_ids=type_ids.astype(np.int32))

    def _before(self, starts: np.ndarray) -> Tokens:
        """Return the text before each start, as far back as its document goes, with the padding first."""
        corpus = self._corpus
        sentences = np.searchsorted(corpus.sentences, starts, "right") - 1
        firsts = corpus.sentences[corpus.documents[np.searchsorted(corpus.documents, sentences, "right") - 1]]
        places = starts[:, None] - self._memory + np.arange(self._memory)
        is_real = places >= firsts[:, None]
        ids = np.where(is_real, corpus.tokens.take(places, mode="clip"), self._tokenizer.pad_id).astype(np.int32)
        return Tokens(ids, np.zeros_like(ids), np.zeros_like(ids), is_real.astype(np.int32))
