"""Find documents that quote a benchmark: eight words in a row of any text in its files."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbert.config import FieldConfig
from jbert.data.cleaning.words import WORD, Words, words_of
from jbert.data.labelled.conll import conll_sentences, is_conll
from jbert.data.labelled.source import Examples, Source
from jbert.data.labelled.values import structure_of
from jbert.data.readers.formats import Text, format_suffix
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError

log = logging.getLogger(__name__)

QUOTED_WORDS = 8
_FEWEST_WORDS = 4  # of a text that has eight only with its punctuation, and is then matched whole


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


def read_quotations(files: Sequence[SourceFile]) -> Quotations:
    by_weight: dict[int, list[np.ndarray]] = {}
    too_short = 0
    for file in files:
        texts = 0
        for text in dict.fromkeys(Examples([file], FieldConfig(), False, None, _texts)):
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
