"""Near duplicates over a whole corpus: a document goes if an earlier one has one of its MinHash bands.

Each shard writes its bands, sorted. Each task then takes one range of their values from every shard, and writes the
duplicates that it finds, sorted by shard. So no process holds more than a range, however large the corpus.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from jbert.data.corpus.minhash import signatures
from jbert.data.hashing import random_bits
from jbert.errors import UserError
from jbert.storage.files import read_range, write_bytes

# As for FineWeb: a copy is found with odds of 99.96% at a Jaccard similarity of 0.9, 77% at 0.75, and 5% at 0.5.
NGRAM, BANDS, ROWS = 5, 14, 8
BANDS_IN_A_TASK = 2**26  # which take 1 GiB, and twice that to sort

_BUCKET_BITS = 12
_PAIR = np.dtype([("key", "<u8"), ("document", "<u8")])  # a document is its shard's number << 32 | its place
_READERS = 16


def bands_of(word_hashes: Sequence[np.ndarray]) -> np.ndarray:
    """Return the documents' MinHash bands, as [documents, BANDS]."""
    table = signatures(np.concatenate(word_hashes), np.array(list(map(len, word_hashes))), NGRAM, BANDS * ROWS)
    return random_bits(np.arange(BANDS), *table.reshape(-1, ROWS, BANDS).swapaxes(0, 1))


def write_bands(path: Path, shard: int, bands: np.ndarray) -> None:
    documents = np.repeat(np.arange(len(bands), dtype=np.uint64) + np.uint64(shard << 32), BANDS)
    _write_sorted(path, bands.ravel(), documents, 64 - _BUCKET_BITS, 2**_BUCKET_BITS)


def bucket_ranges(documents: int) -> list[range]:
    """Return one range of buckets for each task."""
    count = min(max(-(-documents * BANDS // BANDS_IN_A_TASK), 1), 2**_BUCKET_BITS)
    return [range(2**_BUCKET_BITS * task // count, 2**_BUCKET_BITS * (task + 1) // count) for task in range(count)]


def write_duplicates(path: Path, band_files: Sequence[Path], buckets: range) -> None:
    pairs = _read_buckets(band_files, buckets, 2**_BUCKET_BITS)
    order = np.argsort(pairs["key"], kind="stable")  # so the earliest document of each key comes first
    keys, documents = pairs["key"][order], pairs["document"][order]
    del pairs, order
    repeats = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    _write_sorted(path, documents[repeats], documents[keys.searchsorted(keys[repeats])], 32, len(band_files))


def duplicates_in(shard: int, shards: int, duplicate_files: Sequence[Path]) -> dict[int, tuple[int, int]]:
    """Map each of a shard's duplicates to the shard and the place of the earliest document that it repeats."""
    pairs = np.sort(_read_buckets(duplicate_files, range(shard, shard + 1), shards), order=["key", "document"])
    pairs = pairs[np.unique(pairs["key"], return_index=True)[1]]
    return {copy % 2**32: divmod(earlier, 2**32) for copy, earlier in pairs.tolist()}


def _write_sorted(path: Path, keys: np.ndarray, documents: np.ndarray, shift: int, buckets: int) -> None:
    """Write a table of where each bucket starts, and then the sorted pairs. A key's bucket is its upper bits."""
    order = np.argsort(keys, kind="stable")
    pairs = np.empty(len(order), _PAIR)
    pairs["key"], pairs["document"] = keys[order], documents[order]
    starts = (pairs["key"] >> shift).astype(np.int64).searchsorted(np.arange(buckets + 1))
    write_bytes(path, starts.astype("<i8").tobytes() + pairs.tobytes())


def _read_buckets(paths: Sequence[Path], bucket_range: range, buckets: int) -> np.ndarray:
    def exactly(path: Path, start: int, stop: int) -> bytes:
        if len(content := read_range(path, start, stop)) != stop - start:
            raise UserError(f"{path} is damaged. Remove {path.parents[1]}, and run this again.")
        return content

    def read(path: Path) -> np.ndarray:
        starts = np.frombuffer(exactly(path, 8 * bucket_range.start, 8 * (bucket_range.stop + 1)), "<i8")
        return np.frombuffer(exactly(path, *(8 * (buckets + 1) + _PAIR.itemsize * starts[[0, -1]]).tolist()), _PAIR)

    with ThreadPoolExecutor(_READERS) as pool:
        return np.concatenate(list(pool.map(read, paths)))
