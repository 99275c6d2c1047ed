"""Rules on a document's words, length, repetition and boilerplate, and the masking of addresses in it.

No rule needs spaces, full stops or a list of stop words.
"""

import contextlib
import ipaddress
import itertools
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import regex

from jbert.data.hashing import random_bits
from jbert.data.sentences import ENDS_SENTENCE

WORD = 6  # the weight of a whole word
# These scripts put no spaces between words. There each letter, with its marks, counts as a half or a third of one.
_HALVES, _THIRDS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Yi}ー", r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_UNSPACED, _HALF = regex.compile(f"[{_HALVES}{_THIRDS}]"), regex.compile(f"[{_HALVES}]")
_SPACED_UNIT = regex.compile(r"[\p{L}\p{M}\p{N}]+")
_UNIT = regex.compile(
    rf"(?V1)[[{_HALVES}{_THIRDS}]&&[\p{{L}}\p{{N}}]]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--[{_HALVES}{_THIRDS}]]+"
)
_BASE, _INVERSE = 0x9E3779B97F4A7C15, pow(0x9E3779B97F4A7C15, -1, 2**64)

_MENU_WORDS, _MENU_LINES = 6, 4  # a menu is 4 lines in a row, each under 6 words and with no sentence's end
_LONGEST_MENU_LINE = 120  # characters, which only saves counting words
_BYTES_IN_A_WORD = 8
_LEAST_LETTERS = 0.5
_MOST_GARBLED = 0.01
# These follow Rae et al. (2021), except for the runs: their limit takes treaties and other legal text for spam.
_MOST_IN_REPEATED_LINES, _MOST_IN_ONE_PAIR, _MOST_IN_REPEATED_RUNS, _MOST_CUT_LINES = 0.2, 0.2, 0.3, 0.3
_RUN_WORDS, _FEWEST_REPEATS, _FEWEST_CUT_LINES = 10, 5, 3

_NOT_LETTERS = regex.compile(r"[^\p{L}\p{M}\s]")
# Burmese writers end whole sentences with dots.
_CUT_LINE = regex.compile(r"(?r)(?:(?<![\p{Myanmar}.…][\s\u200b]*)[.…]*(?:\.\.\.|…)|[\[(](?:\.\.\.|…))[\p{Pe}\s]*$")

# UTF-8's continuation bytes, as Latin-1 or Windows-1252 shows them, and as Windows-1251 does.
_LATIN_TAILS = "\x80-\xbf" + bytes(range(0x80, 0xA0)).decode("cp1252", "ignore")
_CYRILLIC_TAILS = bytes(range(0x80, 0xC0)).decode("cp1251", "ignore")
_MAYBE_MOJIBAKE = re.compile(f"[Â-ÿРС][{_LATIN_TAILS}{_CYRILLIC_TAILS}à-ÿ]")
_MOJIBAKE = re.compile(
    f"(?:[Â-ß][{_LATIN_TAILS}]|[à-ï][{_LATIN_TAILS}]{{2}}){{2,}}"  # one alone may be true text, as in „Fuß“
    f"|(?!(?<=[A-ZÀ-Þ])[ÃÄÅ][”“’»…—–®™\xa0])[Â-Å][{_LATIN_TAILS}]"  # but not a word in capitals, as in “IRMÃ”
    f"|(?:â[€‚„\x80\x82\x84]|á[º»]|ð[Ÿ\x9f].)[{_LATIN_TAILS}]"
    f"|(?:[РС][{_CYRILLIC_TAILS}]){{3,}}"
    r"|([à-öø-ÿ])(?!\1)[à-öø-ÿ]{5,}"  # a legacy Cyrillic, Greek or Hebrew encoding, read as Latin
)
_FEWEST_MOJIBAKE = 3

# Where no space parts an address from its sentence, it begins and ends where the script changes.
_JOINED = rf"[[{_HALVES}{_THIRDS}\p{{Hangul}}]&&[\p{{L}}\p{{M}}]]"
_SPACED = rf"[[\p{{L}}\p{{M}}\p{{N}}\u200c\u200d]--{_JOINED}]"
_EMAIL = regex.compile(
    rf"(?V1)@(?<=(?P<name>(?:[{_SPACED}._%+\-]|(?<={_SPACED})'(?={_SPACED}))+|[{_JOINED}._\-]{{1,64}})@)"
    rf"[{_SPACED}{_JOINED}\-]{{1,63}}\.(?:(?:[{_SPACED}\-]{{1,63}}|{_JOINED}{{1,63}})\.){{0,7}}"
    rf"(?:xn--[a-z0-9\-]+|[{_SPACED}--\p{{N}}]{{2,24}}|(?<!\.[A-Za-z]+\.){_JOINED}{{2,24}})"
)
_IP = re.compile(
    r"(?<![A-Za-z0-9.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d|[A-Za-z])"
    r"|(?<![A-Za-z0-9:])[23][0-9A-Fa-f]{3}(?::[0-9A-Fa-f]{0,4}){2,7}(?![A-Za-z0-9:])",
    re.ASCII,
)
_URL = re.compile(r"\w+://\S+")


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


def filled_lines(text: str) -> list[str]:
    """Return the lines as the rules see them: stripped, and without the blank ones."""
    return list(filter(None, map(str.strip, text.split("\n"))))


def without_lines(text: str, are_dropped: Iterable[bool]) -> str:
    """Return the text without these of its filled lines. Where blank lines were on both sides, one side's stay."""
    kept: list[str] = []
    verdicts, after_dropped, has_gap = iter(are_dropped), False, False
    for line in text.split("\n"):
        if line.strip():
            after_dropped, has_gap = next(verdicts), not kept or not kept[-1].strip()
        if not (after_dropped and (has_gap or line.strip())):
            kept.append(line)
    return "\n".join(kept)


def in_menus(lines: list[str]) -> list[bool]:
    """Return for each line whether it belongs to a menu, a list of links or a table."""

    def is_label(line: str) -> bool:
        return len(line) < _LONGEST_MENU_LINE and not ENDS_SENTENCE.match(line) and word_count(line) < _MENU_WORDS

    verdicts: list[bool] = []
    for are_labels, group in itertools.groupby(lines, is_label):
        length = len(list(group))
        verdicts += [are_labels and length >= _MENU_LINES] * length
    return verdicts


def is_short(text: str, words: float, fewest: int) -> bool:
    """Return True if the text is short both in words and in bytes, as some languages have few, long words."""
    return words < fewest and len(text.encode()) < _BYTES_IN_A_WORD * fewest


def is_garbled(text: str, words: Words) -> bool:
    """Return True if the text was decoded wrongly, so that it has U+FFFD, or mojibake such as "Ã¤" for "ä"."""
    if text.isascii():
        return False
    sizes = [len(match[0]) for match in _MOJIBAKE.finditer(text)] if _MAYBE_MOJIBAKE.search(text) else []
    if len(sizes) >= _FEWEST_MOJIBAKE and 2 * sum(sizes) > len(text) - len(text.encode("ascii", "ignore")):
        return True
    return text.count("\ufffd") + sum(sizes) > _MOST_GARBLED * len(text)


def has_few_letters(text: str, words: Words) -> bool:
    """Return True if most of the text is not letters, as in tables of numbers and most code."""
    others = len(_NOT_LETTERS.findall(text))
    return others > (1 - _LEAST_LETTERS) * (len(text) - text.count(" ") - text.count("\n"))


def has_repeated_lines(text: str, words: Words) -> bool:
    repeated = sum((count - 1) * len(line) for line, count in Counter(text.split("\n")).items())
    return repeated > _MOST_IN_REPEATED_LINES * len(text)


def has_repeated_words(text: str, words: Words) -> bool:
    """Return True if much of the text is one pair of words, or long runs of words that it has had before."""
    pairs, _ = words.runs(2 * WORD)
    most = np.unique(pairs, return_counts=True)[1].max(initial=0)
    if most >= _FEWEST_REPEATS and 2 * most > _MOST_IN_ONE_PAIR * words.count:
        return True
    runs, ends = words.runs(_RUN_WORDS * WORD)
    is_repeat = np.ones(len(runs), bool)
    is_repeat[np.unique(runs, return_index=True)[1]] = False
    covered = np.maximum.accumulate(ends * is_repeat) > np.arange(len(runs))
    return bool(covered.sum() > _MOST_IN_REPEATED_RUNS * len(words.units))


def has_cut_lines(text: str, words: Words) -> bool:
    """Return True if many lines end in an ellipsis, as in a list of teasers."""
    lines = text.split("\n")
    cut = sum(bool(_CUT_LINE.match(line)) for line in lines)
    return cut >= _FEWEST_CUT_LINES and cut > _MOST_CUT_LINES * len(lines)


FILTERS = {
    "garbled": is_garbled,
    "few_letters": has_few_letters,
    "repeated_lines": has_repeated_lines,
    "repeated_words": has_repeated_words,
    "cut_lines": has_cut_lines,
}


def masked(text: str, counts: Counter[str]) -> str:
    """Replace and count the e-mail and public IP addresses. A version such as 1.2.3.4 cannot be told from one."""

    def example(match: re.Match[str]) -> str:
        with contextlib.suppress(ValueError):
            if (address := ipaddress.ip_address(match[0])).is_global:
                counts["ip"] += 1
                return "192.0.2.1" if address.version == 4 else "2001:db8::1"
        return match[0]

    pieces, end = [], 0
    for email in _EMAIL.finditer(text) if "@" in text else ():
        pieces += [text[end : email.start("name")], "email@example.com"]
        counts["email"] += 1
        end = email.end()
    return _IP.sub(example, "".join(pieces) + text[end:])


def masked_fields(value: Any, counts: Counter[str]) -> Any:
    """Mask the addresses in every text of a record's other fields, except in URLs."""
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeError):
            value = value.decode()
    if isinstance(value, dict):
        return {name: member if name == "url" else masked_fields(member, counts) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [masked_fields(member, counts) for member in value]
    return masked(value, counts) if isinstance(value, str) and not _URL.fullmatch(value) else value
