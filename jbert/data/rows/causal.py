"""Full rows for a decoder: a stretch of the corpus as it runs, in which each position's target is the next token."""

from collections.abc import Sequence

import numpy as np

from jbert.data.corpus.store import Corpus
from jbert.data.hashing import random_bits
from jbert.data.rows.circle import Circle
from jbert.tokenizer import Tokenizer
from jbert.types import TEXT, Batch, Tokens

_NO_TARGET = -1


def opening(tokenizer: Tokenizer, code: str | None = None) -> list[int]:
    """Return the ids before a document: its control code, which is ordinary text, and then the start token."""
    start = tokenizer.special.start
    return [*(tokenizer.ids_of([code])[0] if code else ()), *(() if start is None else (start,))]


class CausalRows:
    """One corpus as an endless, numbered series of rows. An epoch predicts each token, and each document's end.

    The documents in a row do not see each other. A control code also opens a row that begins inside a document.
    """

    def __init__(
        self, corpus: Corpus, tokenizer: Tokenizer, seq_len: int, seed: Sequence[int], code: str | None = None
    ) -> None:
        self._corpus, self._seq_len, self._opening = corpus, seq_len, np.array(opening(tokenizer, code), np.int32)
        self._end = _NO_TARGET if tokenizer.special.end is None else tokenizer.special.end
        self._repeated = len(self._opening) if code else 0
        self.circle = Circle(corpus, len(self._opening), seq_len - self._repeated, random_bits(seq_len, *seed))
        self.rows_per_epoch = self.circle.windows

    def __call__(self, rows: np.ndarray) -> Batch:
        corpus, begins = self._corpus, self.circle.window_starts(rows)
        documents = self.circle.document_at(begins)
        offsets = np.maximum(begins - self.circle.place_of(documents) - self._repeated, 0)
        ids, targets, positions, segment_ids = np.zeros((4, len(rows), self._seq_len), np.int32)
        visited = []
        for row, (document, offset) in enumerate(zip(documents.tolist(), offsets.tolist(), strict=True)):
            filled = segment = 0
            while filled < self._seq_len:
                first, stop = corpus.sentences[corpus.documents[document : document + 2]]
                stretch = self._stretch(corpus.tokens[first:stop], offset, self._seq_len - filled + 1)
                span, segment = slice(filled, filled + len(stretch) - 1), segment + 1
                ids[row, span], targets[row, span] = stretch[:-1], stretch[1:]
                positions[row, span], segment_ids[row, span] = np.arange(len(stretch) - 1), segment
                visited.append(first)
                filled, document, offset = span.stop, (document + 1) % corpus.document_count, 0
        if corpus.check_around:
            corpus.check_around(np.array(visited))
        ids[:, : self._repeated] = self._opening[: self._repeated]
        weights = (targets != _NO_TARGET) & (positions >= self._repeated - 1)  # a code is given, and not predicted
        tokens = Tokens(ids, np.zeros_like(ids), positions, segment_ids)
        return Batch({TEXT: tokens}, {}, {"lm": targets * weights}, {"lm": weights.astype(np.float32)})

    def _stretch(self, text: np.ndarray, offset: int, most: int) -> np.ndarray:
        """Return a slice of the opening, the text and the end token, without copying all of a long text."""
        first = max(offset - len(self._opening), 0)
        return np.concatenate([self._opening[offset:], text[first : first + most], [self._end]])[:most]
