"""Find the documents that repeat an earlier one, and those that quote eight words in a row of a benchmark.

Each shard writes its bands, sorted. Each task then takes one range of their values from every shard, and writes the
duplicates that it finds, sorted by shard. So no process holds more than a range, however large the corpus.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jbert.config import FieldConfig, ReadConfig
from jbert.data.cleaning.filters import WORD, Words, words_of
from jbert.data.corpus.held_out import signatures
from jbert.data.hashing import random_bits
from jbert.data.labelled.conll import conll_sentences, is_conll
from jbert.data.labelled.source import Examples, Source
from jbert.data.labelled.values import structure_of
from jbert.data.readers.formats import Text, format_suffix
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError
from jbert.storage.files import read_range, write_bytes

log = logging.getLogger(__name__)

# As for FineWeb: a copy is found with odds of 99.96% at a Jaccard similarity of 0.9, 77% at 0.75, and 5% at 0.5.
NGRAM, BANDS, ROWS = 5, 14, 8
BANDS_IN_A_TASK = 2**26  # which take 1 GiB, and twice that to sort

_BUCKET_BITS = 12
_PAIR = np.dtype([("key", "<u8"), ("document", "<u8")])  # a document is its shard's number << 32 | its place
_READERS = 16

QUOTED_WORDS = 8
_FEWEST_WORDS = 4  # of a text that has eight only with its punctuation, and is then matched whole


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


class Quotations(NamedTuple):
    """The sorted hashes of the runs to look for, by their weight."""

    hashes: dict[int, np.ndarray]

    def found_in(self, words: Words) -> str | None:
        """Return the first quotation among the words, or None."""
        for weight, known in self.hashes.items():
            runs, ends = words.runs(weight)
            if len(starts := np.flatnonzero(known[known.searchsorted(runs).clip(max=len(known) - 1)] == runs)):
                return " ".join(words.units[starts[0] : ends[starts[0]]])
        return None


def read_quotations(files: Sequence[SourceFile], reading: ReadConfig) -> Quotations:
    by_weight: dict[int, list[np.ndarray]] = {}
    too_short = 0
    for file in files:
        texts = 0
        for text in dict.fromkeys(_texts_to_exclude(file, reading)):
            words = words_of(text)
            if words.count >= QUOTED_WORDS or (words.count >= _FEWEST_WORDS and len(text.split()) >= QUOTED_WORDS):
                weight = min(QUOTED_WORDS * WORD, int(words.weights.sum()))
                by_weight.setdefault(weight, []).append(words.runs(weight)[0])
                texts += 1
            else:
                too_short += words.count >= _FEWEST_WORDS
        if not texts and not file.in_folder:
            raise UserError(f"{file.path} has no text of {QUOTED_WORDS} words to exclude. Pass another --exclude.")
        log.info(f"Excluding {texts:,} text(s) of {file.path}.")
    if files and not by_weight:
        raise UserError(f"The files to exclude have no text of {QUOTED_WORDS} words. Pass another --exclude.")
    if too_short:
        log.info(f"{too_short:,} of their texts have under {QUOTED_WORDS} words, and are not looked for.")
    return Quotations(
        {weight: np.unique(np.concatenate(runs)) for weight, runs in sorted(by_weight.items(), reverse=True)}
    )


def _texts_to_exclude(file: SourceFile, reading: ReadConfig) -> list[str]:
    """Read a file as the corpus is read. A benchmark may be UTF-8 when the corpus is not, so both readings count."""
    config = FieldConfig(encoding=reading.encoding, skip_bad_records=reading.skip_bad_records)
    as_utf8: list[str] = []
    if reading.encoding:
        with contextlib.suppress(UserError):
            as_utf8 = list(Examples([file], FieldConfig(), False, None, _texts))
    try:
        return [*as_utf8, *Examples([file], config, False, None, _texts)]
    except UserError:
        if not as_utf8:
            raise
        return as_utf8


def _texts(source: Source) -> Iterator[str]:
    """Yield every text in a file, in whichever column or field."""
    text = source.text
    if text and _has_a_word_to_a_line(text, source.file.path):
        return (" ".join(sentence.words) for sentence in conll_sentences(source, text))
    if text and text.kind == "other":
        return (cell for _, line in source.lines(text) for cell in line.split("\t"))
    return (string for _, row in source.records() for string in _strings(row))


def _has_a_word_to_a_line(text: Text, path: str) -> bool:
    if text.kind == "json" or format_suffix(path) == ".csv" or not is_conll(text, path):
        return False
    # A table of sentences has tabs too.
    lines = [line for line in text.sample.split("\n", 50)[:50] if "\t" in line and line[0] != "#"]
    cells = (cell for line in lines for cell in line.split("\t"))
    return not any(cell.count(" ") > 2 or (len(cell) > 30 and not cell.isascii()) for cell in cells)


def _strings(value: Any) -> Iterator[str]:
    value = structure_of(value.decode(errors="replace") if isinstance(value, bytes) else value)
    if isinstance(value, str):
        yield value
    elif isinstance(value, list) and all(isinstance(word, str) and " " not in word for word in value):
        yield " ".join(value)
    elif isinstance(value, list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _strings(member)
