"""Find the records of a WARC file, and the next whole one after any damage."""

import itertools
import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from jbert.data.readers.reading import Reading
from jbert.data.sources.compression import decompress
from jbert.data.sources.values import MAX_RECORD_SIZE

OPENING = re.compile(rb"WARC/[01]\.\d+\r?\n")
NAME = re.compile(r"(?i)\.(warc|wet)(\.(gz|bz2|xz|zst))?$")

_BLOCK = 2**16  # which is also the longest header
_HELD_BYTES = 2**22  # of a gzip member, until its checksum has been seen
_GZIP_MAGIC, _GZIP_WINDOW = b"\x1f\x8b\x08", 31
_HEADER = re.compile(OPENING.pattern + rb"(?:[^\r\n][^\n]*\n)*+\r?\n")
_LENGTH = re.compile(rb"(?i)\nContent-Length:[ \t]*(\d{1,20})\s*\n")
_TYPE = re.compile(rb"(?i)\nWARC-Type:")
# These stand for what could not be decompressed, so that it is found like any other damage.
_LOST_RECORD, _LOST_END = b"WARC/1.0\r\n\r\n", b"\x00"


def whole_records(raw: BinaryIO, reading: Reading) -> Iterator[tuple[str, bytes]]:
    """Yield each record's place and bytes. A damaged one is refused or skipped."""
    window = _Window(_blocks(raw))
    for number in itertools.count(1):
        window.skip_gap()
        if not (start := window.peek(0, 1024)):
            return
        header = _HEADER.match(start) or _HEADER.match(window.peek(0, _BLOCK))
        length = header and _TYPE.search(header[0]) and not OPENING.search(header[0], 1) and _LENGTH.search(header[0])
        size = len(header[0]) + int(length[1]) if header and length else None
        if size and size > MAX_RECORD_SIZE:  # such as a video
            reading.skipped["WARC record that is too large to be a page"] += 1
        elif size and _ends_at(window, size):
            yield f"record {number}", window.take(size)
            continue
        else:
            reading.bad_record(f"record {number}", "WARC record that is damaged or cut short", "Fetch the file again")
        window.skip_to_next_opening()


class _Window:
    """A stream in which one can look ahead."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._unread = blocks, bytearray()

    def peek(self, start: int, stop: int) -> bytes:
        while len(self._unread) < stop and (block := next(self._blocks, None)) is not None:
            self._unread += block
        return bytes(self._unread[start:stop])

    def take(self, size: int) -> bytes:
        content = self.peek(0, size)
        del self._unread[:size]
        return content

    def skip_gap(self) -> None:
        while self.peek(0, 1) in (b"\r", b"\n"):
            self.take(1)

    def skip_to_next_opening(self) -> None:
        self.take(1)
        while ahead := self.peek(0, _BLOCK):
            if opening := OPENING.search(ahead):
                self.take(opening.start())
                return
            self.take(_BLOCK - 16)  # an opening may straddle two blocks


def _ends_at(window: _Window, size: int) -> bool:
    """Return True if the record is as long as its header says."""
    if not (last_and_following := window.peek(size - 1, size + 64)):
        return False
    following = last_and_following[1:]
    if not (after_gap := following.lstrip(b"\r\n")) or OPENING.match(after_gap):
        return True
    # Either the next record is the damaged one, or this one has run into it.
    return following.startswith((b"\r\n\r\n", b"\n\n")) and not OPENING.search(window.peek(1, size))


def _blocks(raw: BinaryIO) -> Iterator[bytes]:
    raw.seek(0)
    if raw.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC:
        yield from _gzip_members(raw)
        return
    stream = decompress(raw)
    try:
        while block := stream.read(_BLOCK):
            yield block
    except EOFError:
        yield _LOST_END


def _gzip_members(raw: BinaryIO) -> Iterator[bytes]:
    """Decompress a crawl. Each record is usually a member by itself, so those after a damaged one can be read."""
    raw.seek(0)
    unread = b""
    while unread := unread or raw.read(_BLOCK):
        if not (unread := unread.lstrip(b"\x00")):  # gzip allows padding
            continue
        start, member, held = raw.tell() - len(unread), zlib.decompressobj(_GZIP_WINDOW), bytearray()
        try:
            while not member.eof:
                if not (unread := unread or raw.read(_BLOCK)):
                    raise EOFError
                held += member.decompress(unread, _HELD_BYTES)
                unread = member.unused_data if member.eof else member.unconsumed_tail
                if member.eof or len(held) >= _HELD_BYTES:
                    yield bytes(held)
                    held.clear()
        except (zlib.error, EOFError) as error:
            if _seek_member(raw, start + 1):
                yield _LOST_RECORD
            elif isinstance(error, EOFError):
                yield bytes(held) + _LOST_END
            elif start:
                yield _LOST_RECORD
            else:
                raise  # the file is compressed as a whole, so more than a record would be lost
            unread = b""


def _seek_member(raw: BinaryIO, offset: int) -> bool:
    """Go to the first gzip member from this offset, or else to the file's end and return False."""
    while True:
        raw.seek(offset)
        block = raw.read(2 * _BLOCK)
        for magic in re.finditer(_GZIP_MAGIC, block[: _BLOCK + 2]):
            try:
                is_member = zlib.decompressobj(_GZIP_WINDOW).decompress(block[magic.start() :], 256)
            except zlib.error:
                continue
            if is_member:
                raw.seek(offset + magic.start())
                return True
        if len(block) <= _BLOCK:
            return False
        offset += _BLOCK
