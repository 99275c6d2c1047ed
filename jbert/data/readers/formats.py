"""Tell a file's format from its name and its first bytes."""

import contextlib
import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import BinaryIO, Literal, NamedTuple

from jbert.data.readers import decoding
from jbert.data.readers.reading import Reading, option
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError, first_line

_SAMPLE_BYTES = 2**20
_SAMPLE_CHARACTERS = 2**18
COLUMNAR = re.compile(rb"PAR1[\x00-\x1f]|ARROW1\x00|\xff\xff\xff\xff")
_JSON_OPENING = re.compile(r'\[\s*(\{\s*"|"[^\n]*"\s*[,\]])|\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
_NOT_TEXT = {
    rb"PK\x03\x04|(?s:.{257})ustar|7z\xbc\xaf|Rar!\x1a": (
        "is an archive or Office file. Only .zip, .tar and .xlsx are read, by their names, and no archive inside "
        "another. Rename or unpack it, or save it as text"
    ),
    rb"\xd0\xcf\x11\xe0": "is an old Office file, or one with a password. Save it as .xlsx, CSV or text",
    rb"\{\\rtf": "is RTF. Save it as plain text",
    rb"%PDF-": "is a PDF. Extract its text first, with pdftotext for one",
    rb"\s*(<\?xml[^>]*>\s*)?<mediawiki": "is a raw MediaWiki dump. Run WikiExtractor on it first",
    rb"(?i)\s*(<!doctype html|<html[\s>])": "is a web page. Extract its text first",
    # WikiExtractor's <doc> is read.
    rb"(\xef\xbb\xbf)?\s*(<\?xml\s|<(?!doc\s)\w[^<>\n]*>\s*\n\s*<\w[^<>]*>(?s:.*)</\w+>)": (
        "is XML. Extract its text first"
    ),
}


def format_suffix(path: str) -> str:
    """The part of a name that bears on how the file is read, or nothing."""
    name = PurePosixPath(path.lower())
    if name.parent.suffix in (".xlsx", ".xlsm"):
        return ".csv"  # as which a sheet is opened
    suffix = name.with_suffix("").suffix if name.suffix in decoding.COMPRESSED_SUFFIXES else name.suffix
    return suffix if suffix in (".json", ".jsonl", ".ndjson", ".csv", ".tsv") else ""


class Text(NamedTuple):
    """A file that is open as text, with a sample of its start."""

    stream: io.TextIOWrapper
    sample: str  # how it begins
    kind: Literal["json", "table", "other"]
    has_line_feeds: bool  # and not only the carriage returns of old Macs
    is_compressed: bool


@contextlib.contextmanager
def opened(file: SourceFile) -> Iterator[BinaryIO]:
    try:
        with file.open() as raw:
            yield raw
    except decoding.decompression_errors(zipfile.BadZipFile, UnicodeError) as error:
        raise UserError(
            f"Cannot read {file.path}: {first_line(error)}. If it is damaged or cut short, fetch it again."
        ) from None


def read_head(raw: BinaryIO) -> bytes:
    return decoding.decompress(raw).read(_SAMPLE_BYTES)


def as_text(file: SourceFile, raw: BinaryIO, head: bytes, reading: Reading) -> Text | None:
    """The decoded file, or nothing if it is skipped."""
    encoding = decoding.declared_encoding(head, reading)
    sample = re.sub(r"\r\n?", "\n", head.decode(encoding or "utf-8", "replace"))
    if not sample.strip() and len(head) < _SAMPLE_BYTES:
        reading.skipped["empty file"] += 1
        return None
    if complaint := _why_not_text(head, sample):
        if not file.in_folder or re.match(rb"(?:[^\x00]\x00){16}|(?:\x00[^\x00]){16}", head):
            raise UserError(f"{file.path} {complaint}.")
        reading.skipped["file that is not text"] += 1
        reading.notice(f"skipped, as it {complaint}")
        return None

    suffix = format_suffix(file.path)
    is_json = "json" in suffix or (not suffix and bool(_JSON_OPENING.match(sample.lstrip())))
    encoding = encoding or ("utf-8" if is_json else decoding.guess_encoding(decoding.decompress(raw), reading))
    decoded = head.decode(encoding, "replace")
    sample = re.sub(r"\r\n?", "\n", decoded)[:_SAMPLE_CHARACTERS]
    stream = decoding.open_text(content := decoding.decompress(raw), encoding)
    return Text(
        stream, sample, "json" if is_json else "table" if suffix else "other", "\n" in decoded, content is not raw
    )


def _why_not_text(head: bytes, sample: str) -> str | None:
    known = next((complaint for magic, complaint in _NOT_TEXT.items() if re.match(magic, head)), None)
    if not known and sample.count("\x00", 0, 4096) > 3:  # fixed-width exports leave the odd one
        return f"is not text. If it is UTF-16 without a byte order mark, pass {option('encoding', 'utf-16-le')}"
    return known
