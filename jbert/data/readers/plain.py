"""Split plain text into documents, whether it is hard-wrapped or has a sentence, paragraph or document on each line."""

import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TextIO

import regex

from jbert.data.readers.decoding import BAD_BYTE
from jbert.data.readers.reading import MAX_DOCUMENT_CHARACTERS, Reading, is_damaged
from jbert.data.sentences import ENDS_SENTENCE, split_sentences
from jbert.errors import UserError

_LAST_BREAK = regex.compile(r"(?r)[\s\p{Terminal_Punctuation}]")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Yi}\u3000-\u303f\uff00-\uffef]")
_MIN_WIDTH, _MAX_WIDTH = 30, 135
_MANY_PARAGRAPHS = 50


class Layout(NamedTuple):
    """How a plain text file uses its line breaks."""

    wrapped: bool
    gap: int  # this many blank lines end a document


_LAYOUTS = {"lines": Layout(False, 0), "paragraphs": Layout(False, 1), "wrapped": Layout(True, 2)}


def text_lines(stream: TextIO, reading: Reading) -> Iterator[str]:
    """Yield stripped lines. One that is too long for a document comes as several, cut between words."""
    number, carried = 1, ""
    while line := carried + stream.readline(MAX_DOCUMENT_CHARACTERS - len(carried)):
        carried = ""
        if len(line) == MAX_DOCUMENT_CHARACTERS and not line.endswith("\n"):
            last_break = _LAST_BREAK.search(line)
            if not last_break:
                raise UserError(
                    f"{reading.path}, line {number}: {MAX_DOCUMENT_CHARACTERS:,} characters without a space or "
                    "punctuation are over the limit for text. Remove that line."
                )
            line, carried = line[: last_break.end()], line[last_break.end() :]
        if is_damaged(line):
            reading.bad_bytes(f"line {number}")
        else:
            yield line.strip().lstrip("\ufeff")  # files joined with `cat` have a mark at each seam
        number += line.endswith("\n")


def layout_of(sample: str, reading: Reading) -> Layout:
    if reading.as_written:
        return _LAYOUTS["lines"]
    return _LAYOUTS[reading.config.layout] if reading.config.layout else _detect_layout(sample, reading)


def read_plain(stream: TextIO, layout: Layout, reading: Reading) -> Iterator[str]:
    if reading.as_written:
        text, bad_byte, _ = stream.read().partition(BAD_BYTE)
        if bad_byte:
            reading.bad_bytes("line " + str(text.count("\n") + 1))
        return iter([] if bad_byte else [text])
    return _documents(text_lines(stream, reading), layout)


def unwrap(text: str, reading: Reading) -> str:
    """Return a record's text, with its lines joined into paragraphs if it is hard-wrapped."""
    if reading.as_written or ("\n" not in text and "\r" not in text):
        return text
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text)]
    wrapped = reading.config.layout == "wrapped" if reading.config.layout else _is_wrapped(lines[:2000])
    return _join(lines, wrapped)


def _detect_layout(sample: str, reading: Reading) -> Layout:
    lines = [line.strip() for line in sample.strip().split("\n")]
    wrapped = _is_wrapped(lines)
    layout = _LAYOUTS["wrapped" if wrapped else "paragraphs"]
    documents = list(_documents(lines, layout))
    paragraphs = documents[0].split("\n") if len(documents) == 1 else []
    # Nothing marks where documents end. If the paragraphs are many and substantial, they are the documents.
    many = len(paragraphs) >= _MANY_PARAGRAPHS or (len(paragraphs) > 1 and len(sample) > 500 * _MANY_PARAGRAPHS)
    if many and statistics.median(len(split_sentences(text)) for text in paragraphs[:200]) >= 2:
        reading.notice("nothing marks where documents end, so each paragraph is taken as one")
        return layout._replace(gap=layout.gap - 1)
    if wrapped:
        reading.notice("hard-wrapped, so lines are joined; two blank lines end a document")
    return layout


def _is_wrapped(lines: list[str]) -> bool:
    """Return True if lines inside a block end because they reached a margin, and not because a sentence did."""
    inner = [(line, following) for line, following in itertools.pairwise(lines) if line and following]
    if len(inner) < 2:
        return False
    width = sorted(len(line) for line, _ in inner)[len(inner) * 9 // 10]
    if not _MIN_WIDTH <= width <= _MAX_WIDTH:
        return False
    at_margin = sum(
        len(line) + 1 + min(len(following.partition(" ")[0]), width // 3) > 0.85 * width
        and not ENDS_SENTENCE.match(line)
        for line, following in inner
    )
    return at_margin > len(inner) / 2 and any(
        len(split_sentences(line)) > 1 or ENDS_SENTENCE.match(line) for line in lines
    )


def _documents(lines: Iterable[str], layout: Layout) -> Iterator[str]:
    document: list[str] = []
    size = blanks = 0
    for line in lines:
        if not line:
            blanks += 1
            continue
        if document and (blanks >= layout.gap or size + len(line) > MAX_DOCUMENT_CHARACTERS):
            yield _join(document, layout.wrapped)
            document, size = [], 0
        document += ["", line] if blanks else [line]
        size, blanks = size + len(line) + 1, 0
    if document:
        yield _join(document, layout.wrapped)


def _join(lines: list[str], wrapped: bool) -> str:
    if not wrapped:
        return "\n".join(filter(None, lines))
    paragraphs = (list(block) for filled, block in itertools.groupby(lines, bool) if filled)
    return "\n".join(
        "".join(line if _UNSPACED.match(line[-1]) else f"{line} " for line in paragraph).rstrip()
        for paragraph in paragraphs
    )
