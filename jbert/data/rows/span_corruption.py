"""T5's rows: a stretch of the corpus with a sentinel in place of each of some spans, and those spans as the target."""

import itertools
from collections.abc import Sequence

import numpy as np

from jbert.config import SpanCorruptionConfig
from jbert.data.corpus.store import Corpus
from jbert.data.hashing import random_bits
from jbert.data.rows.circle import Circle
from jbert.data.rows.pair_rows import pair_batch
from jbert.errors import UserError
from jbert.tokenizer import Tokenizer
from jbert.tokenizer.markers import SENTINELS
from jbert.types import Batch


def span_counts(config: SpanCorruptionConfig, seq_len: int) -> tuple[int, int, int]:
    """Return the length of the longest stretch whose source fits a row, its hidden tokens, and their spans."""

    def counts(tokens: int) -> tuple[int, int, int]:
        hidden = min(max(round(tokens * config.mask_rate), 1), tokens - 1)
        return tokens, hidden, min(max(round(hidden / config.mean_span), 1), tokens - hidden)

    def source_fits(length: int) -> bool:
        tokens, hidden, spans = counts(length)
        return tokens - hidden + spans < seq_len

    tokens, hidden, spans = counts(max(itertools.takewhile(source_fits, itertools.count(2))))
    if spans > len(SENTINELS):
        raise UserError(
            f"A row of {seq_len:,} would have {spans} spans, and there are {len(SENTINELS)} sentinels. "
            "Raise pretrain.mean_span, or lower pretrain.mask_rate or train.seq_len."
        )
    return tokens, hidden, spans


class CorruptedRows:
    """One corpus as an endless, numbered series of rows. As in T5, a stretch runs on from one document to the next."""

    def __init__(
        self, corpus: Corpus, tokenizer: Tokenizer, config: SpanCorruptionConfig, seq_len: int, seed: Sequence[int]
    ) -> None:
        self._corpus, self._tokenizer, self._key = corpus, tokenizer, random_bits(seq_len, *seed)
        self._tokens, self._hidden, self._spans = span_counts(config, seq_len)
        self._sentinels = tokenizer.ids_of(SENTINELS[: self._spans])
        self.circle = Circle(corpus, 0, self._tokens, self._key)
        self._lengths, self.rows_per_epoch = (seq_len, self._hidden + self._spans + 1), self.circle.windows

    def __call__(self, rows: np.ndarray) -> Batch:
        corpus, end, pairs = self._corpus, [self._tokenizer.end_id], []
        places = (self.circle.window_starts(rows)[:, None] + np.arange(self._tokens)) % self.circle.length
        if corpus.check_around:
            corpus.check_around(places.ravel() + corpus.sentences[corpus.documents[0]])
        for row, ids in zip(rows.tolist(), corpus.ids[places], strict=True):
            sizes = [self._sizes(self._tokens - self._hidden, row, 0), self._sizes(self._hidden, row, 1)]
            parts = np.split(ids, np.cumsum(np.column_stack(sizes))[:-1])  # kept and hidden spans in turn
            source = itertools.chain(*zip(parts[::2], self._sentinels, strict=True))
            target = itertools.chain(*zip(self._sentinels, parts[1::2], strict=True))
            pairs.append([(np.concatenate([*source, end]), np.concatenate([*target, end]))])
        return pair_batch(pairs, self._lengths, self._tokenizer.pad_id)

    def _sizes(self, tokens: int, row: int, draw: int) -> np.ndarray:
        """Return a size for each span, with every way to share out the tokens equally likely."""
        cuts = np.argsort(random_bits(self._key, row, draw, np.arange(tokens - 1)))[: self._spans - 1] + 1
        return np.diff([0, *np.sort(cuts), tokens])
