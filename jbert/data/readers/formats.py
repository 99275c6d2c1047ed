"""Tell a file's format from its name and its first bytes."""

import io
import re
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from jbert.data.readers import warc, web
from jbert.data.readers.decoding import COMPRESSED_SUFFIXES
from jbert.data.readers.reading import option

Format = Literal["data set", "columnar", "page", "warc", "json", "table", "wiki", "other"]

_COLUMNAR = re.compile(rb"PAR1[\x00-\x1f]|ARROW1\x00|\xff\xff\xff\xff")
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
    rb"(?i)\s*(<!doctype html|<html[\s>])": "is a web page, and not what its name says. Fetch it again, or rename it",
    # WikiExtractor's <doc> is read.
    rb"(\xef\xbb\xbf)?\s*(<\?xml\s|<(?!doc\s)\w[^<>\n]*>\s*\n\s*<\w[^<>]*>(?s:.*)</\w+>)": (
        "is XML. Extract its text first"
    ),
}


class Text(NamedTuple):
    """A file that is open as text."""

    stream: io.TextIOWrapper
    sample: str  # how it begins, with "\n" for every kind of line end
    kind: Format
    has_line_feeds: bool  # False if it has only the carriage returns of old Macs
    is_compressed: bool

    def first_lines(self, count: int = 20) -> list[str]:
        """Return those of the first lines that are not blank, stripped."""
        return [stripped for line in self.sample.split("\n", count)[:count] if (stripped := line.strip())]


def format_suffix(path: str) -> str:
    """Return the part of a file's name that bears on how it is read, which may be empty."""
    name = PurePosixPath(path.lower())
    if name.parent.suffix in (".xlsx", ".xlsm"):
        return ".csv"  # a sheet is opened as CSV
    suffix = name.with_suffix("").suffix if name.suffix in COMPRESSED_SUFFIXES else name.suffix
    return suffix if suffix in (".json", ".jsonl", ".ndjson", ".csv", ".tsv") else ""


def binary_format(path: str, head: bytes) -> Format | None:
    """Return the file's format if its reader takes bytes, and None if it must be decoded first."""
    if _COLUMNAR.match(head):
        return "columnar"
    if web.HTML_NAME.search(path) or (web.HTML.match(head) and not format_suffix(path)):
        return "page"
    return "warc" if warc.OPENING.match(head) or (warc.NAME.search(path) and b"\nWARC-" in head) else None


def text_format(path: str, sample: str) -> Format:
    """Return a decoded file's format. An "other" file is plain text, or a table whose name does not say so."""
    if suffix := format_suffix(path):
        return "json" if "json" in suffix else "table"
    if _JSON_OPENING.match(sample.lstrip()):
        return "json"
    return "wiki" if web.OPENING_TAG.match(sample.lstrip()) else "other"


def why_not_text(head: bytes, sample: str) -> str | None:
    complaint = next((complaint for magic, complaint in _NOT_TEXT.items() if re.match(magic, head)), None)
    if not complaint and sample.count("\x00", 0, 4096) > 3:  # fixed-width exports leave the odd one
        return f"is not text. If it is UTF-16 without a byte order mark, pass {option('encoding', 'utf-16-le')}"
    return complaint
