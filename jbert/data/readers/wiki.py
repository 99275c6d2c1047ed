"""Read WikiExtractor's output, and remove the markup that it leaves behind."""

import html
import re
from collections.abc import Iterator
from typing import TextIO

from jbert.data.readers.plain import text_lines
from jbert.data.readers.reading import MAX_DOCUMENT_CHARACTERS, Reading, Record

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
