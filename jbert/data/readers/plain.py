"""Split plain text into documents, whether it is hard-wrapped or has a sentence, paragraph or document on each line.

Only a layout's own marks are taken out of the text: what separates the documents, and hard wraps.
"""

import io
import itertools
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TextIO

import regex

from jbert.data.readers.decoding import BAD_BYTE
from jbert.data.readers.reading import MAX_DOCUMENT_CHARACTERS, Reading, is_damaged
from jbert.data.sentences import split_sentences, wrap_width
from jbert.errors import UserError

_LAST_BREAK = regex.compile(r"(?r)[\s\p{Terminal_Punctuation}]")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Yi}\u3000-\u303f\uff00-\uffef]")
_MANY_PARAGRAPHS = 50


class Layout(NamedTuple):
    """How a plain text file uses its line breaks."""

    wrapped: bool
    gap: int  # this many blank lines end a document
    margin: int = 0  # a line with room for the next word before this column was ended on purpose


_LAYOUTS = {"lines": Layout(False, 0), "paragraphs": Layout(False, 1), "wrapped": Layout(True, 2)}


def lines_as_written(stream: TextIO, reading: Reading) -> Iterator[str]:
    """Yield lines with their ends. One that is too long for a document comes as several, cut between words."""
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
            yield line.lstrip("\ufeff")  # files joined with `cat` have a mark at each seam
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
    return _documents(lines_as_written(stream, reading), layout)


def unwrap(text: str, reading: Reading) -> str:
    """Return a record's text as it is, unless the user has named the layout `wrapped`."""
    if reading.as_written or reading.config.layout != "wrapped":
        return text
    return _join(list(io.StringIO(text, newline=None)), _LAYOUTS["wrapped"])


def _detect_layout(sample: str, reading: Reading) -> Layout:
    width = wrap_width([line.strip() for line in sample.split("\n")])
    layout = _LAYOUTS["wrapped"]._replace(margin=width * 2 // 3) if width else _LAYOUTS["paragraphs"]
    documents = list(_documents(io.StringIO(sample), layout._replace(margin=0)))
    paragraphs = list(filter(str.strip, documents[0].split("\n"))) if len(documents) == 1 else []
    # Nothing marks where documents end. If the paragraphs are many and substantial, they are the documents.
    many = len(paragraphs) >= _MANY_PARAGRAPHS or (len(paragraphs) > 1 and len(sample) > 500 * _MANY_PARAGRAPHS)
    if many and statistics.median(len(split_sentences(text)) for text in paragraphs[:200]) >= 2:
        reading.notice("nothing marks where documents end, so each paragraph is taken as one")
        return layout._replace(gap=layout.gap - 1)
    if width:
        reading.notice("hard-wrapped, so lines are joined; two blank lines end a document")
    return layout


def _documents(lines: Iterable[str], layout: Layout) -> Iterator[str]:
    document: list[str] = []
    size, blanks, last_blank = 0, 0, ""
    for line in lines:
        if not line.strip():
            blanks, last_blank = blanks + 1, line
            continue
        if document and (blanks >= layout.gap or size + len(last_blank + line) > MAX_DOCUMENT_CHARACTERS):
            yield _join(document, layout)
            document, size = [], 0
        document += [last_blank, line] if blanks and document else [line]  # no layout has two inside a document
        size, blanks, last_blank = size + len(last_blank + line), 0, ""
    if document:
        yield _join(document, layout)


def _join(lines: list[str], layout: Layout) -> str:
    """Join a document's lines, without their hard wraps and without the end of the last one."""
    pieces = lines[:1] if layout.wrapped else lines
    for line, following in itertools.pairwise(lines) if layout.wrapped else ():
        ending, opening = line.rstrip(), following.lstrip()
        if ending and opening and len(ending) + 1 + len(opening.partition(" ")[0]) > layout.margin:
            pieces[-1] = pieces[-1].rstrip() + ("" if _UNSPACED.match(ending[-1]) else " ")
            pieces.append(opening)
        else:
            pieces.append(following)
    return "".join(pieces).removesuffix("\n")
