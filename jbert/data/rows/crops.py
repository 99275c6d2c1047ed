"""Pairs from plain text: two random stretches of one passage, as in Contriever (Izacard et al., 2022)."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jbert.data.corpus.store import Corpus
from jbert.data.hashing import below, random_bits, shuffled
from jbert.data.rows.match_rows import TERM
from jbert.data.rows.sequences import Shape, TokenSequence, join, to_batch
from jbert.tokenizer import Tokenizer
from jbert.types import Batch

SHORTEST_PASSAGE = 8


class Opening(NamedTuple):
    """A prompt's ids, and where the pooling starts in a text that has it."""

    ids: Sequence[int]
    pooling_start: int


class Crops:
    """An endless, numbered series of rows, each with a passage's two crops. An epoch visits every passage.

    The crops have half of a passage's tokens together, and the query a tenth to a half of those. They may overlap.
    """

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, passage_length: int, seed: Sequence[int]) -> None:
        self._corpus, self._tokenizer, self._key = corpus, tokenizer, random_bits(*seed)
        self._bounds = corpus.sentences[corpus.documents]
        lengths = np.diff(self._bounds)
        self._counts = np.where(lengths < SHORTEST_PASSAGE, 0, -(-lengths // passage_length))
        self._ends, self._most_tokens = np.cumsum(self._counts), passage_length // 2
        self.count = int(self._counts.sum())

    def row_length(self, openings: Sequence[Opening]) -> int:
        return self._most_tokens + sum(len(opening.ids) - self._tokenizer.frame.room(0) for opening in openings)

    def pairs(self, rows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Return each row's passage, query and document."""
        epoch, turn = np.divmod(rows, self.count)
        numbers = shuffled(turn, self.count, random_bits(self._key, epoch))
        document = np.searchsorted(self._ends, numbers, side="right")
        count, first = self._counts[document], self._bounds[document]
        part, length = numbers - (self._ends[document] - count), self._bounds[document + 1] - first
        starts, stops = first + part * length // count, first + (part + 1) * length // count
        if self._corpus.check_around:
            self._corpus.check_around(starts)
        total = (stops - starts) // 2
        share, *offsets = (random_bits(self._key, rows, draw) for draw in range(3))
        query = np.maximum(total // 10 + below(share, total // 2 - total // 10 + 1), 1)
        crops = [
            self._crops(starts + below(bits, stops - starts - size + 1), size)
            for bits, size in zip(offsets, (query, total - query), strict=True)
        ]
        passages = [self._corpus.tokens[start:stop] for start, stop in zip(starts, stops, strict=True)]
        return list(zip(passages, *crops, strict=True))

    def batch(self, openings: Sequence[Opening], length: int, rows: np.ndarray) -> Batch:
        """Return these rows as a batch. `openings` are the query's and the document's."""
        pairs = self.pairs(rows)
        sequences = [list(map(self._sequence, openings, crops)) for _, *crops in pairs]
        hashes = np.array([[zlib.crc32(ids.tobytes()) for ids in texts] for texts in pairs], np.uint32)
        keys = hashes[:, [[0, 1], [0, 2]]]  # each crop has its passage's hash and its own
        batch = to_batch(sequences, Shape(len(rows), length, 2), TERM)
        return batch._replace(targets={"keys": keys[:, None]}, weights={TERM: np.ones((len(rows), 1), np.float32)})

    def _sequence(self, opening: Opening, ids: np.ndarray) -> TokenSequence:
        tokens = join(self._tokenizer, [*opening.ids, *ids.tolist()])
        return tokens._replace(at=tokens.at + opening.pooling_start)

    def _crops(self, starts: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
        """Return the crops, each trimmed so that it begins at the start of a word."""
        crops = (self._corpus.tokens[start : start + size] for start, size in zip(starts, sizes, strict=True))
        return [ids[self._tokenizer.starts_word[ids].argmax() :] for ids in crops]
