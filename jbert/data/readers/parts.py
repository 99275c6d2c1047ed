"""Read one part of a large text file. A part starts at the first border between documents in its share of the bytes."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, TextIO

from jbert.data.readers import decoding
from jbert.data.readers.formats import Text
from jbert.data.readers.reading import Reading
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError

LINE_END, WIKI_ARTICLE = rb"\n", rb"\n(?=<doc )"
BLANK_LINE = rb"[ \t\r]{0,100}\n"

_BLOCK, _OVERLAP = 2**18, 2**10
_LIKE_ASCII = ("utf-8", "utf-8-sig", "cp1252", "iso8859-1")  # in these, a line feed is a single byte


def open_part(file: SourceFile, raw: BinaryIO, text: Text, border: bytes | None, reading: Reading) -> TextIO:
    """Return this part's text. If the bytes show no `border`, the first part is all of it and the others are empty."""
    (number, count), encoding = file.part, codecs.lookup(text.stream.encoding).name
    if count == 1:
        return text.stream
    if border is None or encoding not in _LIKE_ASCII or text.is_compressed:
        return io.StringIO() if number else text.stream
    first, following = (file.size * index // count for index in (number, number + 1))
    start = _after_border(raw, border, first, following) if number else 0
    if start is None:
        return io.StringIO()
    stop = _after_border(raw, border, following, file.size) or file.size
    reading.first_byte = start
    return decoding.open_text(io.BufferedReader(_Range(raw, start, stop, text)), reading)


@contextlib.contextmanager
def true_line_numbers(file: SourceFile, reading: Reading) -> Iterator[None]:
    """Correct the line number in an error. A part counts from 1, as counting the lines before it is slow."""
    try:
        yield
    except UserError as error:
        first_byte, match = reading.first_byte, re.match(rf"({re.escape(file.path)}, line )(\d+)", str(error))
        if not (first_byte and match):
            raise
        with file.open() as raw:
            blocks = (raw.read(min(_BLOCK, first_byte - start)) for start in range(0, first_byte, _BLOCK))
            line = int(match[2]) + sum(block.count(b"\n") for block in blocks)
        raise UserError(f"{match[1]}{line}{str(error)[match.end() :]}") from None


def _after_border(raw: BinaryIO, border: bytes, start: int, stop: int) -> int | None:
    """Return the end of the first border that begins between these bytes."""
    for offset in range(start, stop, _BLOCK):
        raw.seek(offset)
        match = re.search(border, raw.read(_BLOCK + _OVERLAP))
        if match and match.start() < min(_BLOCK, stop - offset):
            return offset + match.end()
    return None


class _Range(io.RawIOBase):
    def __init__(self, raw: BinaryIO, start: int, stop: int, whole: Text) -> None:
        self._raw, self._left = raw, stop - start
        self._whole = whole  # held, because it would close the file if it were collected
        raw.seek(start)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._raw.read(min(len(buffer), self._left))
        buffer[: len(content)] = content
        self._left -= len(content)
        return len(content)
