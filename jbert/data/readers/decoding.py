"""Bytes to characters: decompression, and encodings that are either certain or refused."""

import bz2
import codecs
import gzip
import importlib
import io
import itertools
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TextIO

from jbert.data.readers.reading import MAX_RECORD_SIZE, Reading, is_damaged, option
from jbert.errors import UserError

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"  # imported by the first such file
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")

_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": lambda raw: gzip.GzipFile(fileobj=raw, mode="rb"),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2File,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda raw: _open_zstd(raw),
}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}

# Text in any of these would also decode as Windows-1252, into nonsense, so the detector must be able to name them.
_LEGACY_ENCODINGS = "cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp874 cp932 cp949 big5 gb18030".split()
_NO_EVIDENCE = 0.04  # the detector's confidence in a few accented names, which fit several languages
_BYTES_TO_SNIFF = 16 * 2**20
_ASCII_BYTES = bytes(range(128))

codecs.register_error("jbert.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def _open_zstd(raw: BinaryIO) -> Any:
    zstd = importlib.import_module(_ZSTD)
    long_windows = {int(zstd.DecompressionParameter.window_log_max): 31}  # `zstd --long` is common for large dumps
    return zstd.ZstdFile(raw, options=long_windows)


def decompression_errors(*others: type[Exception]) -> tuple[type[Exception], ...]:
    """Return the errors that reading a damaged compressed file can have raised, with these others."""
    errors: tuple[type[Exception], ...] = (EOFError, OSError, zlib.error, lzma.LZMAError, *others)
    return (*errors, sys.modules[_ZSTD].ZstdError) if _ZSTD in sys.modules else errors


def decompress(raw: BinaryIO) -> BinaryIO:
    """The file from its start, decompressed according to its first bytes."""
    raw.seek(0)
    head = raw.read(16)
    raw.seek(0)
    return next((opener(raw) for magic, opener in _DECOMPRESSORS.items() if re.match(magic, head)), raw)


def declared_encoding(head: bytes, reading: Reading) -> str | None:
    """The encoding that the file's byte order mark or the user names."""
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
    if reading.config.encoding:
        try:
            b"test".decode(reading.config.encoding, "ignore")
        except LookupError:
            raise UserError(f"{reading.config.encoding} is not an encoding. Try cp1252, utf-16 or shift_jis.") from None
    return marked or reading.config.encoding


def guess_encoding(stream: BinaryIO, reading: Reading) -> str:
    """UTF-8, unless no line of the text is and chardet takes it for Windows-1252 or Latin-1."""
    sample = b""
    while len(sample) < _BYTES_TO_SNIFF and (block := stream.read(2**18)):
        sample += block
        if not block.isascii() and len(sample.translate(None, _ASCII_BYTES)) > 500:
            break
    if sample.isascii():
        return "utf-8"
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample, final=not stream.read(1))
    lines = [line for line in text.splitlines() if not line.isascii()]
    damaged = sum(map(is_damaged, lines))
    if 2 * damaged <= len(lines):
        return "utf-8"  # a damaged line will be reported with its number
    if damaged == len(lines) and _is_windows_1252("\n".join(lines).encode(errors="surrogateescape")):
        reading.notice("not UTF-8, and read as Windows-1252 (Latin-1)")
        return "cp1252"
    if reading.config.skip_bad_records and damaged > 1:  # skipping would drop every line with an accent
        raise UserError(f"{reading.path} is not UTF-8. Name its encoding with {option('encoding', 'NAME')}.")
    return "utf-8"


def _is_windows_1252(sample: bytes) -> bool:
    import chardet

    found = chardet.detect(sample, include_encodings=_LEGACY_ENCODINGS)
    agrees = sample.decode(found["encoding"] or "ascii", "replace") == sample.decode("cp1252", "replace")
    return agrees or found["confidence"] < _NO_EVIDENCE


def open_text(stream: BinaryIO, encoding: str) -> io.TextIOWrapper:
    """Text with "\\n" for every kind of line end. A bad byte becomes a mark that `is_damaged` finds."""
    return io.TextIOWrapper(stream, encoding, errors="jbert.mark", newline=None)


def numbered_lines(stream: TextIO, reading: Reading) -> Iterator[tuple[str, str]]:
    """Whole lines, each with its place."""
    for number in itertools.count(1):
        if not (line := stream.readline(MAX_RECORD_SIZE + 1)):
            return
        if len(line) > MAX_RECORD_SIZE:
            raise reading.too_large(f"line {number}")
        yield f"line {number}", line
