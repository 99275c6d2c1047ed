"""MinHash signatures: the share of places in which two agree estimates the Jaccard similarity of their n-grams."""

import numpy as np

from jbert.data.hashing import random_bits

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_EMPTY = np.iinfo(np.uint64).max


def signatures(values: np.ndarray, lengths: np.ndarray, ngram: int, size: int) -> np.ndarray:
    """Return [documents, size], for documents of these lengths whose tokens or words lie end to end in `values`.

    This is the fast sketch of Dahlgaard et al. (2017). An n-gram's hash picks one place, which keeps its smallest, so
    the cost does not grow with `size`. Places that stay empty are filled by further rounds with other hashes.
    """
    hashes, owners = _ngram_hashes(values, lengths, ngram)
    table, first_round = np.full(len(lengths) * size, _EMPTY), 0
    while len(hashes):
        rounds = np.arange(first_round, 2 * first_round + 1, dtype=np.uint64)[:, None]
        bits = random_bits(hashes + rounds * _MULTIPLIER)
        places = owners * size + (((bits >> 32) * np.uint64(size)) >> 32).astype(np.int64)
        np.minimum.at(table, places.ravel(), (rounds << 32 | bits & 0xFFFFFFFF).ravel())
        has_gaps = (table.reshape(-1, size) == _EMPTY).any(axis=1)[owners]
        hashes, owners, first_round = hashes[has_gaps], owners[has_gaps], 2 * first_round + 1
    return table.reshape(-1, size).astype(np.uint32)


def _ngram_hashes(values: np.ndarray, lengths: np.ndarray, ngram: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each n-gram's hash and its document. A document that is shorter than an n-gram counts as one."""
    owners = np.repeat(np.arange(len(lengths)), lengths)
    # With a gap after each document, no n-gram reaches into the next.
    places = np.arange(len(values)) + owners * (ngram - 1)
    spaced = np.zeros(len(values) + (len(lengths) + 1) * (ngram - 1), np.uint64)
    spaced[places] = values.astype(np.uint64) + np.uint64(1)
    hashes = np.zeros(len(spaced) - ngram + 1, np.uint64)
    for offset in range(ngram):
        hashes = (hashes + spaced[offset : offset + len(hashes)]) * _MULTIPLIER
        hashes ^= hashes >> 29
    ends = np.cumsum(lengths)
    is_whole = np.arange(len(values)) <= np.maximum(ends - ngram, ends - lengths)[owners]
    return hashes[places[is_whole]], owners[is_whole]
