"""Web pages, by themselves or in WARC files, as their main text; and the text in WET files."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from jbert.data.readers.reading import MAX_RECORD_SIZE, Reading
from jbert.errors import first_line

WARC = re.compile(rb"WARC/[01]\.\d+\r?\n")
HTML = re.compile(
    rb"(?is)(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?((?><!--.*?-->)\s*)*(<!doctype\s+html|<(html|head|body)[\s>])"
)
HTML_NAME = re.compile(r"(?i)\.x?html?(\.(gz|bz2|xz|zst))?$")

_PAGE_TYPES = ("text/html", "application/xhtml+xml")


def read_page(stream: BinaryIO, reading: Reading) -> Iterator[str]:
    if len(content := stream.read(MAX_RECORD_SIZE + 1)) > MAX_RECORD_SIZE:
        raise reading.too_large("the page")
    yield main_text(content, reading.config.encoding)


def main_text(page: bytes, encoding: str | None) -> str:
    """Without scripts, menus, sidebars, footers and the like. Each block is a line."""
    from resiliparse.extract.html2text import extract_plain_text

    text = extract_plain_text(_decoded(page, encoding), main_content=True, list_bullets=False, alt_texts=False)
    return "\n".join(filter(None, map(str.strip, text.split("\n"))))


def _decoded(content: bytes, encoding: str | None) -> str:
    from resiliparse.parse.encoding import bytes_to_str, detect_encoding

    # UTF-8 comes before the page's own word and the detector's guess, as text in no other encoding passes for it.
    other = str(detect_encoding(content, from_html_meta=True))
    return str(bytes_to_str(content, encoding or "utf-8", errors="replace", fallback_encodings=("utf-8", other)))


def read_warc(stream: BinaryIO, reading: Reading) -> Iterator[str]:
    from fastwarc.warc import ArchiveIterator

    records = ArchiveIterator(stream, parse_http=False, stream_detect=False)
    for number in itertools.count(1):
        try:
            if (record := next(records, None)) is None:
                return
            if record.content_length > MAX_RECORD_SIZE:  # such as a video
                reading.skipped["WARC record that is too large to be a page"] += 1
                continue
            content = record.reader.read()
            if "Content-Length" not in record.headers or len(content) < record.content_length:
                raise EOFError("it ends inside a record")
        except (OSError, EOFError) as error:
            reading.bad_record(f"record {number}", f"damaged or cut short ({first_line(error)})", "Fetch it again")
            return
        reading.url = (record.headers.get("WARC-Target-URI") or "").strip("<>") or None
        if (text := _text_of(record, content, reading)) is not None:
            yield text


def _text_of(record: Any, content: bytes, reading: Reading) -> str | None:
    """What servers sent is often broken and cannot be mended, so it is counted and never refused."""
    from fastwarc.warc import WarcRecordType

    if record.record_type not in (WarcRecordType.response, WarcRecordType.resource, WarcRecordType.conversion):
        return None
    kind, encoding = (
        record.headers.get("Content-Type"),
        "utf-8" if record.record_type == WarcRecordType.conversion else None,
    )
    if record.is_http:
        try:
            record.set_bytes_content(content)
            record.parse_http(auto_decode="all", quirks_mode=True)
            content = record.reader.read(MAX_RECORD_SIZE)
        except (OSError, ValueError):
            reading.skipped["response that cannot be decoded"] += 1
            return None
        if record.http_headers.status_code != 200:
            reading.skipped["redirect or error page"] += 1
            return None
        kind, encoding = record.http_content_type, record.http_charset
    kind = (kind or "").partition(";")[0].strip().lower()
    if kind in _PAGE_TYPES or (not kind and HTML.match(content)):
        return main_text(content, encoding)
    if kind == "text/plain" and not (reading.url or "").startswith("metadata:"):  # which is a crawler's own log
        return "\n".join(filter(None, map(str.strip, _decoded(content, encoding).splitlines())))
    reading.skipped["WARC record that is not a page"] += 1
    return None
