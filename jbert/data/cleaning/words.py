"""A text as its words, in any script, and the hashes of runs of them."""

import unicodedata
import zlib
from typing import NamedTuple

import numpy as np
import regex

from jbert.data.hashing import random_bits

WORD = 6  # the weight of a whole word
# These scripts put no spaces between words. There each letter, with its marks, counts as a half or a third of one.
_HALVES, _THIRDS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Yi}ー", r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_UNSPACED, _HALF = regex.compile(f"[{_HALVES}{_THIRDS}]"), regex.compile(f"[{_HALVES}]")
_SPACED_UNIT = regex.compile(r"[\p{L}\p{M}\p{N}]+")
_UNIT = regex.compile(
    rf"(?V1)[[{_HALVES}{_THIRDS}]&&[\p{{L}}\p{{N}}]]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--[{_HALVES}{_THIRDS}]]+"
)
_BASE, _INVERSE = 0x9E3779B97F4A7C15, pow(0x9E3779B97F4A7C15, -1, 2**64)


class Words(NamedTuple):
    """A text's words, without case, punctuation or spacing."""

    units: list[str]
    hashes: np.ndarray
    weights: np.ndarray

    @property
    def count(self) -> float:  # type: ignore[override]
        return float(self.weights.sum()) / WORD

    def runs(self, weight: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the hash and the end of the shortest run of this weight from each unit, as far as there is one."""
        totals = np.append(0, np.cumsum(self.weights))
        ends = totals.searchsorted(totals[:-1] + weight)
        ends = ends[ends < len(totals)]
        powers, inverses = (np.cumprod(np.full(len(self.hashes), base, np.uint64)) for base in (_BASE, _INVERSE))
        sums = np.append(np.uint64(0), np.cumsum(self.hashes * powers))
        return (sums[ends] - sums[: len(ends)]) * inverses[: len(ends)], ends


def words_of(text: str) -> Words:
    text = unicodedata.normalize("NFKC", text).casefold()
    has_unspaced = not text.isascii() and _UNSPACED.search(text)
    units = (_UNIT if has_unspaced else _SPACED_UNIT).findall(text)
    hashes = random_bits(np.fromiter(map(zlib.crc32, map(str.encode, units)), np.uint64, len(units)))
    weights = np.fromiter(map(_weight, units), np.int64, len(units)) if has_unspaced else np.full(len(units), WORD)
    return Words(units, hashes[: len(units)], weights)


def word_count(line: str) -> float:
    """Return `words_of(line).count`, more quickly for a short text."""
    if line.isascii() or not _UNSPACED.search(line):
        return len(_SPACED_UNIT.findall(line))
    return sum(map(_weight, _UNIT.findall(line))) / WORD


def _weight(unit: str) -> int:
    if not _UNSPACED.match(unit):
        return WORD
    return WORD // 2 if _HALF.match(unit) else WORD // 3
