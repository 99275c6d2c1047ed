"""Read each file of a corpus in its own format."""

import contextlib
import dataclasses
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import BinaryIO, TextIO

from jbert.config import ReadConfig
from jbert.data.readers import decoding, parts, web
from jbert.data.readers.delimited import delimited_records, find_table, names_text
from jbert.data.readers.formats import COLUMNAR, Text, as_text, opened, read_head
from jbert.data.readers.json_tables import has_a_row_to_a_line, json_rows
from jbert.data.readers.plain import layout_of, read_plain
from jbert.data.readers.reading import MAX_DOCUMENT_CHARACTERS, Reading
from jbert.data.readers.records import Record, first_records, prose_fields, read_records
from jbert.data.readers.wiki import OPENING_TAG, read_wiki
from jbert.data.sentences import cut_to_length
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError

log = logging.getLogger(__name__)

_TEXT_FIELDS = "text,content,body,sentence,article,document,abstract"
_HEADER_WITHIN = 2000  # characters
_REGULAR_SHARE = 0.9


class Reader:
    """Reads files one after another, and keeps account of what it skipped and what it assumed."""

    def __init__(self, config: ReadConfig) -> None:
        self._config = config
        self.skipped: Counter[str] = Counter()
        self.notices: dict[str, str] = {}
        self.bytes_read = 0

    def documents(self, file: SourceFile) -> Iterator[str]:
        return self._documents(file, Reading(file.path, self._config, self.skipped, self.notices))

    def documents_with_urls(self, file: SourceFile) -> Iterator[tuple[str, str | None]]:
        reading = Reading(file.path, self._config, self.skipped, self.notices)
        return ((text, reading.url) for text in self._documents(file, reading))

    def whole_texts(self, file: SourceFile) -> Iterator[str]:
        """As `documents`, but a plain file is one text, and no text's white space is changed."""
        return self._documents(file, Reading(file.path, self._config, self.skipped, self.notices, as_written=True))

    def coded_documents(self, file: SourceFile, code_field: str) -> Iterator[tuple[str, str]]:
        """Each with the control code that its record has in this field."""
        reading = Reading(file.path, self._config, self.skipped, self.notices, code_field=code_field)
        for text in self._documents(file, reading):
            if reading.code is None:
                raise UserError(
                    f"{file.path} has no records, so no field `{code_field}`. Pass a table or JSON, or unset "
                    "data.code_field to give each corpus one code."
                )
            yield reading.code, text

    def log_account(self) -> None:
        for message, path in self.notices.items():
            log.info(f"{path}: {message}.")
        for reason, count in self.skipped.items():
            log.info(f"Skipped: {reason} ({count:,}).")

    def _documents(self, file: SourceFile, reading: Reading) -> Iterator[str]:
        bytes_before = self.bytes_read
        with opened(file) as raw, _with_true_line_numbers(file, reading):
            for text in _read(file, raw, reading):
                if not raw.closed:
                    self.bytes_read = bytes_before + raw.tell()
                if text.strip():
                    yield from [text] if reading.as_written else cut_to_length(text, MAX_DOCUMENT_CHARACTERS)
                else:
                    self.skipped["no text in the record"] += 1
        self.bytes_read = bytes_before + file.size


@contextlib.contextmanager
def _with_true_line_numbers(file: SourceFile, reading: Reading) -> Iterator[None]:
    """A part counts its lines from 1. Those before it are counted only for a message."""
    try:
        yield
    except UserError as error:
        if not (reading.first_byte and (found := re.match(rf"({re.escape(file.path)}, line )(\d+)", str(error)))):
            raise
        line = int(found[2]) + parts.lines_before(file, reading.first_byte)
        raise UserError(f"{found[1]}{line}{str(error)[found.end() :]}") from None


def _read(file: SourceFile, raw: BinaryIO, reading: Reading) -> Iterator[str]:
    if file.decode_records:
        numbered = enumerate(file.decode_records(file), 1)
        return read_records(((f"record {number}", record) for number, record in numbered), reading)

    head, is_later_part = read_head(raw), file.part[0] > 0
    if COLUMNAR.match(head):
        from jbert.data.readers.columnar import columnar_records, whole_records

        read = whole_records if "," in (reading.config.text_field or "") or reading.code_field else columnar_records
        return read_records(read(decoding.decompress(raw), head, reading, file.part), reading)
    is_page = web.HTML.match(head) or web.HTML_NAME.search(file.path)
    if is_page or web.WARC.match(head):
        read_web = web.read_page if is_page else web.read_warc
        return iter(()) if is_later_part else read_web(decoding.decompress(raw), reading)

    # A file that is skipped is counted once, by its first part.
    counting = dataclasses.replace(reading, skipped=Counter()) if is_later_part else reading
    if not (text := as_text(file, raw, head, counting)):
        return iter(())
    if text.kind == "json":
        return _read_json(file, raw, text, reading)
    if text.kind == "table" or _has_header(text, reading):  # in which a line break may lie inside a cell
        return (
            iter(()) if is_later_part else read_records(delimited_records(text.stream, text.sample, reading), reading)
        )
    if reading.config.text_field:
        reading.notice(f"no header names a column `{reading.config.text_field}`, so it is read as plain text")
    if OPENING_TAG.match(text.sample.lstrip()):
        return read_wiki(parts.own_part(file, raw, text, parts.WIKI_ARTICLE, reading), reading)
    layout = layout_of(text.sample, reading)
    border = parts.LINE_END + parts.BLANK_LINE * layout.gap
    return read_plain(parts.own_part(file, raw, text, border, reading), layout, reading)


def _read_json(file: SourceFile, raw: BinaryIO, text: Text, reading: Reading) -> Iterator[str]:
    wanted = (reading.config.text_field or _TEXT_FIELDS).casefold().split(",")

    def rows_of(stream: TextIO, reading: Reading) -> Iterator[Record]:
        return json_rows(text._replace(stream=stream), reading, lambda name: name.casefold() in wanted)  # type: ignore[arg-type]

    head: list[Record] = []
    border = parts.LINE_END if has_a_row_to_a_line(text) else None
    if file.part[0] and border:  # what is wrong in the head is the first part's to report
        lenient = dataclasses.replace(reading.config, skip_bad_records=True)
        head = first_records(rows_of(text.stream, dataclasses.replace(reading, config=lenient, skipped=Counter())))
    rows = rows_of(parts.own_part(file, raw, text, border, reading), reading)
    first = first_records(rows)
    if file.in_folder and not head and _is_settings(first, wanted):
        reading.skipped["JSON file with no text"] += 1
        return iter(())
    return read_records(itertools.chain(first, rows), reading, head)


def _is_settings(records: Sequence[Record], wanted: Sequence[str]) -> bool:
    """Whether a JSON file is one object without prose, as programs leave beside their output."""
    if len(records) != 1 or not isinstance(value := records[0][1], dict):
        return False
    return not any(name.casefold() in wanted for name in value) and not prose_fields([value], value)


def _has_header(text: Text, reading: Reading) -> bool:
    """Whether a file is a table although its name does not say so: it names the text's column, and its rows fit."""
    top = text.sample[:_HEADER_WITHIN]
    if (reading.config.text_field or "text").casefold().partition(",")[0] not in top.casefold():
        return False
    table = find_table(text.sample, lambda row: names_text(row, reading))
    return bool(table and table.fit[0] and len(table.header) > 1 and table.fit[1] > _REGULAR_SHARE)
