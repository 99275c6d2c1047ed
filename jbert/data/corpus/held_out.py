"""Choose a store's held-out documents, so that none has a near twin among those that are trained on."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jbert.data.corpus.minhash import signatures
from jbert.data.corpus.store import Corpus

HELD_OUT_SHARE = 0.05
HELD_OUT_TOKENS = 500_000
_MOST_CANDIDATES = 20_000
_MIN_DOCUMENTS = 2  # on each side, for next-sentence negatives
# Twins share about half of their runs of three tokens, or more. Sketches that share a band are compared in full.
_NGRAM, _SKETCH_SIZE, _LEAST_AGREEMENT = 3, 32, 16
_TOKENS_AT_ONCE = 2**20


class Documents(NamedTuple):
    """What the choice of a split needs to know of some documents."""

    hashes: np.ndarray
    sizes: np.ndarray  # in tokens
    sketches: np.ndarray

    def take(self, rows: np.ndarray) -> "Documents":
        return Documents(*(part[rows] for part in self))


class Split(NamedTuple):
    """The documents to hold out. Identical documents have one hash, and so are on the same side."""

    held_out: np.ndarray  # hashes
    near_twins: int  # distinct held-out documents that have one in training, where that could not be avoided
    passed_over: int  # documents that were not held out, as they have one


def sketches_of(tokens: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return signatures(tokens, sizes, _NGRAM, _SKETCH_SIZE).astype("<u2")


def choose_split(chunks: Callable[[], Iterable[Documents]]) -> Split:
    """Hold out the documents with the lowest hashes. Each takes its near twins along, or stays in training."""
    candidates, total = _lowest(chunks())
    count, budget = len(candidates.hashes), min(HELD_OUT_SHARE * total, HELD_OUT_TOKENS)
    if count < 2 * _MIN_DOCUMENTS:
        return Split(candidates.hashes[:0], 0, 0)
    fitting = np.searchsorted(np.cumsum(candidates.sizes), budget, "right")
    lowest = candidates.take(np.arange(np.clip(fitting, _MIN_DOCUMENTS, count - _MIN_DOCUMENTS)))

    groups, has_twin_outside = _groups(candidates, chunks())
    members, sizes = np.bincount(groups, minlength=count), np.bincount(groups, candidates.sizes, count)
    is_barred = (np.bincount(groups, has_twin_outside, count) > 0) | ((members > 1) & (sizes > budget))
    free = np.flatnonzero((members > 0) & ~is_barred)
    taken = np.cumsum(members[free])
    least, most = np.searchsorted(taken, _MIN_DOCUMENTS) + 1, np.searchsorted(taken, count - _MIN_DOCUMENTS, "right")
    if least > most:
        return Split(lowest.hashes, count_twins(lowest, chunks()), 0)
    chosen = free[: np.clip(np.searchsorted(np.cumsum(sizes[free]), budget, "right"), least, most)]
    return Split(candidates.hashes[np.isin(groups, chosen)], 0, int(is_barred[groups[: chosen[-1]]].sum()))


def count_twins(held_out: Documents, chunks: Iterable[Documents]) -> int:
    """Return how many of the held-out documents have a near twin among the others."""
    finder, has_twin = _TwinFinder(held_out.sketches), np.zeros(len(held_out.hashes), bool)
    for chunk in chunks:
        has_twin[finder.all_twins_of(chunk.sketches[~np.isin(chunk.hashes, held_out.hashes)])] = True
    return int(has_twin.sum())


def documents_in(corpus: Corpus, hashes: np.ndarray) -> Iterator[Documents]:
    """Yield the documents of a written store, in chunks. `hashes` has one entry for each of them."""
    first = 0
    while first < corpus.document_count:
        bounds = corpus.sentences[corpus.documents[first : first + _TOKENS_AT_ONCE // 16 + 1]]
        bounds = bounds[: max(np.searchsorted(bounds, bounds[0] + _TOKENS_AT_ONCE), 2)]
        sizes = np.diff(bounds)
        yield Documents(
            hashes[first : first + len(sizes)], sizes, sketches_of(corpus.tokens[bounds[0] : bounds[-1]], sizes)
        )
        first += len(sizes)


def joined(chunks: Iterable[Documents]) -> Documents:
    """Return each distinct document once, in the order of their hashes."""
    documents = Documents(*map(np.concatenate, zip(*chunks, strict=True)))
    return documents.take(np.unique(documents.hashes, return_index=True)[1])


def _lowest(chunks: Iterable[Documents]) -> tuple[Documents, int]:
    """Return the documents with the lowest hashes, and the number of tokens in all documents."""
    lowest, total = Documents(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros((0, _SKETCH_SIZE), "<u2")), 0
    for chunk in chunks:
        total += int(chunk.sizes.sum())
        if len(lowest.hashes) == _MOST_CANDIDATES:
            chunk = chunk.take(chunk.hashes < lowest.hashes[-1])
        if len(chunk.hashes):
            lowest = joined([lowest, chunk])
            lowest = lowest.take(np.arange(min(len(lowest.hashes), _MOST_CANDIDATES)))
    return lowest, total


def _groups(candidates: Documents, chunks: Iterable[Documents]) -> tuple[np.ndarray, np.ndarray]:
    """Return the first candidate that twins link each one to, and whether it has a twin that is no candidate."""
    finder, has_twin_outside = _TwinFinder(candidates.sketches), np.zeros(len(candidates.hashes), bool)
    for chunk in chunks:
        has_twin_outside[finder.pairs(chunk.sketches[chunk.hashes > candidates.hashes[-1]])[0]] = True
    ones, others = finder.pairs(candidates.sketches)
    groups = np.arange(len(candidates.hashes))
    while (groups[ones] != groups[others]).any():
        lower = np.minimum(groups[ones], groups[others])
        np.minimum.at(groups, np.concatenate([ones, others]), np.tile(lower, 2))
        groups = groups[groups]
    return groups, has_twin_outside


class _TwinFinder:
    """An index of some sketches by their bands, each of which is a pair of places."""

    def __init__(self, sketches: np.ndarray) -> None:
        self._sketches = sketches
        self._bands = [np.unique(band, return_index=True) for band in sketches.view("<u4").T]

    def pairs(self, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of twins in the index and in `others`. Of indexed ones with one band, only the first."""
        suspects = []
        for (keys, owners), band in zip(self._bands, others.view("<u4").T, strict=True):
            places = np.searchsorted(keys, band).clip(max=len(keys) - 1)
            matched = np.flatnonzero(keys[places] == band)
            suspects.append((owners[places[matched]], matched))
        indexed, queried = map(np.concatenate, zip(*suspects, strict=True))
        are_twins = (self._sketches[indexed] == others[queried]).sum(axis=1) >= _LEAST_AGREEMENT
        return indexed[are_twins], queried[are_twins]

    def all_twins_of(self, others: np.ndarray) -> np.ndarray:
        """Return the numbers of all the indexed sketches that have a twin in `others`."""
        twins = others[np.unique(self.pairs(others)[1])]
        return _TwinFinder(twins).pairs(self._sketches)[1] if len(twins) else np.zeros(0, int)
