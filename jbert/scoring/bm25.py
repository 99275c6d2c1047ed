"""BM25 as Lucene computes it, with no stemmer and no stop words, so that it suits any language."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import regex
import scipy  # which imports `sparse` only when it is used

from jbert.scoring.nearest import BLOCK
from jbert.scoring.word_tokenizers import UNSPACED_SCRIPTS

K1, B = 0.9, 0.4  # BEIR's

_RUN = regex.compile(rf"([{UNSPACED_SCRIPTS}]+)|([^\W{UNSPACED_SCRIPTS}]+)")


def terms_of(text: str) -> list[str]:
    """Return the text's words, and in a script without spaces each character and each pair of neighbours."""
    terms = []
    for unspaced, word in _RUN.findall(unicodedata.normalize("NFKC", text).casefold()):
        terms += [word] if word else [*unspaced, *(unspaced[n : n + 2] for n in range(len(unspaced) - 1))]
    return terms


class Bm25:
    """A `Scorer` that reads the corpus once when it is made, and keeps counts of the queries' terms alone."""

    def __init__(self, queries: Sequence[str], corpus: Iterable[str]) -> None:
        query_terms = dict.fromkeys(term for query in queries for term in terms_of(query))
        self._numbers = {term: number for number, term in enumerate(query_terms)}
        frequencies, documents, length = Counter[str](), 0, 0
        for terms in map(terms_of, corpus):
            frequencies.update(self._numbers.keys() & terms)
            documents, length = documents + 1, length + len(terms)
        containing = np.array([frequencies[term] for term in self._numbers])
        self._mean_length = max(length / documents, 1)
        self._queries = self._counts(queries)[0]
        self._queries.data *= np.log1p((documents - containing + 0.5) / (containing + 0.5))[self._queries.indices]

    def __call__(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        counts, lengths = self._counts(texts)
        counts.data /= counts.data + np.repeat(K1 * (1 - B + B * lengths / self._mean_length), np.diff(counts.indptr))
        for first in range(0, self._queries.shape[0], BLOCK):
            yield (self._queries[first : first + BLOCK] @ counts.T).toarray().astype(np.float32)

    def _counts(self, texts: Sequence[str]) -> tuple["scipy.sparse.csr_array", np.ndarray]:
        """Return the counts as [texts, the queries' terms], and each text's length."""
        columns, ends, lengths = [], [0], []
        for terms in map(terms_of, texts):
            columns += [self._numbers[term] for term in terms if term in self._numbers]
            ends.append(len(columns))
            lengths.append(len(terms))
        counts = scipy.sparse.csr_array((np.ones(len(columns)), columns, ends), (len(texts), len(self._numbers)))
        counts.sum_duplicates()
        return counts, np.array(lengths)
