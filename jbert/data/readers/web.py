"""Read the main text of pages: HTML by itself or in WARC files, WET files, and WikiExtractor's output."""

import html
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TextIO

from jbert.data.readers.plain import text_lines
from jbert.data.readers.reading import MAX_DOCUMENT_CHARACTERS, Reading, Record
from jbert.data.sources.values import MAX_RECORD_SIZE
from jbert.errors import first_line, require_extra

WARC = re.compile(rb"WARC/[01]\.\d+\r?\n")
HTML = re.compile(
    rb"(?is)(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?((?><!--.*?-->)\s*)*(<!doctype\s+html|<(html|head|body)[\s>])"
)
HTML_NAME = re.compile(r"(?i)\.x?html?(\.(gz|bz2|xz|zst))?$")

_PAGE_TYPES = ("text/html", "application/xhtml+xml")

OPENING_TAG = re.compile(r"<doc\b[^\n]*>")

_TITLE = re.compile(r'\btitle="(.*)"')
_ENTITY = re.compile(r"&(?:[A-Za-z]+|#\d+|#x[\dA-Fa-f]+);")
_TAGS = (
    "a|abbr|b|big|blockquote|br|center|chem|cite|code|dd|del|dfn|div|dl|dt|em|font|gallery|h[1-6]|hr|i|includeonly|ins|"
    "li|math|noinclude|nowiki|ol|onlyinclude|p|poem|pre|ref|references|s|section|small|span|strong|sub|sup|table|td|"
    "templatestyles|th|tr|tt|u|ul|var"
)
_LINK = re.compile(r"\[\[(?:[^\[\]|\n]{0,300}\|)?([^\[\]|\n]{0,300})\]\]")
_MARKUP = re.compile(
    rf"</?(?i:{_TAGS})(?:\s[^<>\n]{{0,500}})?/?>"
    r"|\[\[(?:Category|File|Image):[^\n]{0,1000}"
    r"|\{\{[^{}\n]{0,1000}(?:\}\})?"
    r"|__(?:NO|FORCE)?(?:TOC|EDITSECTION|INDEX)__"
    r"|Section::::|BULLET::::-?"
)


def page_records(stream: BinaryIO, reading: Reading) -> Iterator[Record]:
    if len(content := stream.read(MAX_RECORD_SIZE + 1)) > MAX_RECORD_SIZE:
        raise reading.too_large("the page")
    page = content.decode(reading.encoding, "replace") if reading.encoding else _decoded(content, None)
    yield "the page", {"text": _main_text(page, reading)}


def warc_records(stream: BinaryIO, reading: Reading) -> Iterator[Record]:
    """Yield a record for each page, with its address as its id."""
    warc = require_extra("fastwarc.warc", "clean", f"Reading the crawl {reading.path}")
    records = warc.ArchiveIterator(stream, parse_http=False, stream_detect=False)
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
        url = (record.headers.get("WARC-Target-URI") or "").strip("<>") or None
        if (text := _text_of(record, content, url, reading)) is not None:
            yield f"record {number}", {"id": url, "url": url, "text": text}


def _text_of(record: Any, content: bytes, url: str | None, reading: Reading) -> str | None:
    """Return a WARC record's text. What servers sent cannot be mended, so a broken page is counted and not refused."""
    record_type, content_type = (record.headers.get(name, "") for name in ("WARC-Type", "Content-Type"))
    if record_type.lower() not in ("response", "resource", "conversion"):
        return None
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
        content_type = record.http_headers.get("Content-Type", "")
    media_type = content_type.partition(";")[0].strip().lower()
    if record_type.lower() == "conversion":
        content_type = f"{media_type}; charset=utf-8"  # as WET files are
    if media_type in _PAGE_TYPES or (not media_type and HTML.match(content)):
        return _main_text(_decoded(content, content_type), reading)
    if media_type == "text/plain" and not (url or "").startswith("metadata:"):  # that is a crawler's log
        return _joined(_decoded(content, content_type).splitlines())
    reading.skipped["WARC record that is not a page"] += 1
    return None


def _decoded(content: bytes, content_type: str | None) -> str:
    """Decode a page as a browser does, by the WHATWG rules."""
    from w3lib.encoding import html_to_unicode

    return html_to_unicode(content_type, content)[1]


def _main_text(page: str, reading: Reading) -> str:
    """Return a page's text without scripts, menus, sidebars, footers and the like. Each block is a line."""
    html2text = require_extra("resiliparse.extract.html2text", "clean", f"Reading HTML in {reading.path}")
    text = html2text.extract_plain_text(page, main_content=True, list_bullets=False, alt_texts=False)
    return _joined(text.split("\n"))


def _joined(lines: Iterable[str]) -> str:
    return "\n".join(filter(None, map(str.strip, lines)))


def clean_article(text: str, title: str) -> str:
    """Return an article's prose, without the title that opens it."""
    first, _, rest = text.strip().partition("\n")
    if html.unescape(first).strip() == html.unescape(title).strip():
        text = rest
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    return _LINK.sub(r"\1", _MARKUP.sub(lambda markup: " " if markup[0].lower().startswith("<br") else "", text))


def wiki_records(stream: TextIO, reading: Reading) -> Iterator[Record]:
    return ((f"article {number}", {"text": text}) for number, text in enumerate(_articles(stream, reading), 1))


def _articles(stream: TextIO, reading: Reading) -> Iterator[str]:
    lines: list[str] = []
    title, size = "", 0
    for line in filter(None, text_lines(stream, reading)):
        is_tag = line == "</doc>" or bool(OPENING_TAG.fullmatch(line))
        if lines and (is_tag or size + len(line) > MAX_DOCUMENT_CHARACTERS):
            yield clean_article("\n".join(lines), title)
            lines, size = [], 0
        if is_tag:
            title = "".join(_TITLE.findall(line))
        else:
            lines.append(line)
            size += len(line) + 1
    if lines:
        yield clean_article("\n".join(lines), title)
