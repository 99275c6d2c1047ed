"""One part of a large text file, from the first border between documents in its share of bytes to the next's."""

import codecs
import io
import re
from typing import Any, BinaryIO, TextIO

from jbert.data.readers import decoding
from jbert.data.readers.formats import Text
from jbert.data.readers.reading import Reading
from jbert.data.sources.file import SourceFile

LINE_END, WIKI_ARTICLE = rb"\n", rb"\n(?=<doc )"
BLANK_LINE = rb"[ \t\r]{0,100}\n"

_BLOCK, _OVERLAP = 2**18, 2**10
_LIKE_ASCII = ("utf-8", "utf-8-sig", "cp1252", "iso8859-1")  # whose line feeds are single bytes


def own_part(file: SourceFile, raw: BinaryIO, text: Text, border: bytes | None, reading: Reading) -> TextIO:
    """Where the file has no `border` that its bytes show, its first part is all of it, and the others are empty."""
    (number, count), encoding = file.part, codecs.lookup(text.stream.encoding).name
    if count == 1:
        return text.stream
    if border is None or encoding not in _LIKE_ASCII or text.is_compressed:
        return io.StringIO() if number else text.stream
    first, following = (file.size * own // count for own in (number, number + 1))
    start = _after_border(raw, border, first, following) if number else 0
    if start is None:
        return io.StringIO()
    stop = _after_border(raw, border, following, file.size) or file.size
    reading.first_byte = start
    return decoding.open_text(io.BufferedReader(_Range(raw, start, stop, text)), encoding)


def lines_before(file: SourceFile, byte: int) -> int:
    with file.open() as raw:
        return sum(raw.read(min(_BLOCK, byte - start)).count(b"\n") for start in range(0, byte, _BLOCK))


def _after_border(raw: BinaryIO, border: bytes, start: int, stop: int) -> int | None:
    """The end of the first border that begins between these bytes."""
    for offset in range(start, stop, _BLOCK):
        raw.seek(offset)
        found = re.search(border, raw.read(_BLOCK + _OVERLAP))
        if found and found.start() < min(_BLOCK, stop - offset):
            return offset + found.end()
    return None


class _Range(io.RawIOBase):
    def __init__(self, raw: BinaryIO, start: int, stop: int, whole: Text) -> None:
        self._raw, self._left = raw, stop - start
        self._whole = whole  # which would close the file if it were collected
        raw.seek(start)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._raw.read(min(len(buffer), self._left))
        buffer[: len(content)] = content
        self._left -= len(content)
        return len(content)
