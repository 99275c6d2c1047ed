"""The best documents for each query, exactly, from a corpus that is read once and a block at a time."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jbert.types import Array

BLOCK = 2048  # of documents, and of queries

# From a block of documents to their scores, [queries, documents], for one block of queries after another.
Scorer = Callable[[Sequence[str]], Iterable[Array]]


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
