"""Find each query's best documents exactly, by vectors or by Lucene's BM25, reading the corpus a block at a time.

BM25 has no stemmer and no stop words, so that it suits any language.
"""

import functools
import itertools
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import regex
import scipy  # which imports `sparse` only when it is used

from jbert.scoring.texts import UNSPACED_SCRIPTS
from jbert.types import Array

BLOCK = 2048  # of documents, and of queries

# From a block of documents to their scores, [queries, documents], for one block of queries after another.
Scorer = Callable[[Sequence[str]], Iterable[Array]]

K1, B = 0.9, 0.4  # BEIR's

_RUN = regex.compile(rf"([{UNSPACED_SCRIPTS}]+)|([^\W{UNSPACED_SCRIPTS}]+)")


class _HasText(Protocol):
    @property
    def text(self) -> str: ...


Item = TypeVar("Item", bound=_HasText)


class Hit(NamedTuple, Generic[Item]):
    """A document that a query found, with its score."""

    document: Item
    score: float


def nearest(scorer: Scorer, documents: Iterable[Item], top: int) -> list[list[Hit[Item]]]:
    """Return each query's best documents, with ties in order. Only those that lead for some query stay in memory."""
    best: dict[int, tuple[Array, Array]] = {}  # the scores and the documents' numbers, for each block of queries
    kept: dict[int, Item] = {}
    remaining, first = iter(documents), 0
    while block := list(itertools.islice(remaining, BLOCK)):
        for number, scores in enumerate(scorer([document.text for document in block])):
            empty = np.zeros((len(scores), 0), np.float32), np.zeros((len(scores), 0), np.int32)
            best[number] = _merged(*best.get(number, empty), scores, first, top)
        kept.update(enumerate(block, first))
        leading = np.unique(np.concatenate([np.ravel(numbers) for _, numbers in best.values()]))
        kept, first = {number: kept[number] for number in leading.tolist()}, first + len(block)
    return [
        [Hit(kept[number], score) for number, score in zip(*row, strict=True)]
        for scores, numbers in best.values()
        for row in zip(numbers.tolist(), scores.tolist(), strict=True)
    ]


@functools.partial(jax.jit, static_argnums=4)
def _merged(scores: Array, numbers: Array, new: Array, first: int, top: int) -> tuple[Array, Array]:
    numbers = jnp.concatenate([numbers, jnp.broadcast_to(first + jnp.arange(new.shape[1]), new.shape)], axis=1)
    best, places = jax.lax.top_k(jnp.concatenate([scores, new], axis=1), min(top, numbers.shape[1]))
    return best, jnp.take_along_axis(numbers, places, axis=1)


def vector_scorer(queries: np.ndarray, encode: Callable[[Sequence[str]], np.ndarray], similarity: str) -> Scorer:
    def score(texts: Sequence[str]) -> Iterator[Array]:
        documents = encode(texts)
        for first in range(0, len(queries), BLOCK):
            yield _similarities(queries[first : first + BLOCK], documents, similarity)

    return score


def paired_similarities(first: np.ndarray, second: np.ndarray, similarity: str) -> np.ndarray:
    by_row = jax.vmap(functools.partial(_similarities, similarity=similarity))
    return np.asarray(by_row(first[:, None], second[:, None])).ravel()


@functools.partial(jax.jit, static_argnames="similarity")
def _similarities(queries: Array, documents: Array, similarity: str) -> jax.Array:
    """Return [queries, documents]. A distance is negated, so that higher is always nearer."""
    if similarity in ("euclidean", "manhattan"):
        return -jnp.linalg.norm(queries[:, None] - documents, 2 if similarity == "euclidean" else 1, axis=-1)
    if similarity == "cosine":
        queries, documents = (
            vectors / jnp.maximum(jnp.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
            for vectors in (queries, documents)
        )
    return jnp.matmul(queries, documents.T, precision="highest")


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
