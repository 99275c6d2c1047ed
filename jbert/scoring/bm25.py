"""BM25 as Lucene computes it, with no stemmer and no stop words, so that it suits any language."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import regex
import scipy  # which imports `sparse` only when it is used

from jbert.scoring.nearest import BLOCK

K1, B = 0.9, 0.4  # BEIR's

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_RUN = regex.compile(rf"([{_UNSPACED}]+)|([^\W{_UNSPACED}]+)")


def terms_of(text: str) -> list[str]:
    """Words; and in a script without spaces, each character and each two in a row."""
    terms = []
    for unspaced, word in _RUN.findall(unicodedata.normalize("NFKC", text).casefold()):
        terms += [word] if word else [*unspaced, *(unspaced[n : n + 2] for n in range(len(unspaced) - 1))]
    return terms


class Bm25:
    """A `Scorer`. Making it reads the corpus once, and keeps counts of the queries' terms alone."""

    def __init__(self, queries: Sequence[str], corpus: Iterable[str]) -> None:
        self._numbers = {term: n for n, term in enumerate(dict.fromkeys(t for own in queries for t in terms_of(own)))}
        frequencies, documents, length = Counter[str](), 0, 0
        for terms in map(terms_of, corpus):
            frequencies.update(self._numbers.keys() & terms)
            documents, length = documents + 1, length + len(terms)
        found_in = np.array([frequencies[term] for term in self._numbers])
        self._mean_length = max(length / documents, 1)
        self._queries = self._counts(queries)[0]
        self._queries.data *= np.log1p((documents - found_in + 0.5) / (found_in + 0.5))[self._queries.indices]

    def __call__(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        counts, lengths = self._counts(texts)
        counts.data /= counts.data + np.repeat(K1 * (1 - B + B * lengths / self._mean_length), np.diff(counts.indptr))
        for first in range(0, self._queries.shape[0], BLOCK):
            yield (self._queries[first : first + BLOCK] @ counts.T).toarray().astype(np.float32)

    def _counts(self, texts: Sequence[str]) -> tuple["scipy.sparse.csr_array", np.ndarray]:
        """[texts, the queries' terms], and each text's length."""
        columns, ends, lengths = [], [0], []
        for terms in map(terms_of, texts):
            columns += [self._numbers[term] for term in terms if term in self._numbers]
            ends.append(len(columns))
            lengths.append(len(terms))
        counts = scipy.sparse.csr_array((np.ones(len(columns)), columns, ends), (len(texts), len(self._numbers)))
        counts.sum_duplicates()
        return counts, np.array(lengths)
