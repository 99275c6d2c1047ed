"""One file as rows or as lines, and the account of what was assumed and skipped."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, TypeVar

from jbert.config import FieldConfig
from jbert.data.labelled.columns import KNOWN_NAMES, Columns, key
from jbert.data.labelled.tables import table_records
from jbert.data.labelled.values import BadRecordError
from jbert.data.readers import decoding
from jbert.data.readers.formats import COLUMNAR, Text, as_text, opened, read_head
from jbert.data.readers.json_records import json_records, member_records
from jbert.data.readers.reading import Reading, is_damaged
from jbert.data.readers.records import Record, first_records
from jbert.data.sources.file import SourceFile

logger = logging.getLogger(__name__)

Example = TypeVar("Example")
_SQUAD_OPENING = re.compile(r'\s*\{\s*("version"\s*:[^,]*,\s*)?"data"\s*:\s*\[\s*\{')


class Source:
    """One open file of labelled data."""

    def __init__(self, file: SourceFile, raw: BinaryIO, config: FieldConfig, labelled: bool) -> None:
        self.config, self.labelled = config, labelled
        self.reading = Reading(file.path, config, Counter(), {}, may_skip=labelled)
        self.text: Text | None = None
        self._file = file
        self._records: Iterator[Record] = iter(())
        if file.decode_records:
            self._records = ((f"record {number}", row) for number, row in enumerate(file.decode_records(file), 1))
        elif COLUMNAR.match(head := read_head(raw)):
            from jbert.data.readers.columnar import whole_records

            self._records = whole_records(decoding.decompress(raw), head, self.reading)
        else:
            self.text = as_text(file, raw, head, self.reading)

    def records(self) -> Iterator[Record]:
        if not self.text:
            return self._records
        if self.text.kind == "json":
            return _json_rows(self.text, self.reading)
        return table_records(self._file, self.text, self.config, self.reading)

    def lines(self, text: Text) -> Iterator[tuple[str, str]]:
        """Each line of a plain text, blank ones too."""
        for place, line in decoding.numbered_lines(text.stream, self.reading):
            if is_damaged(line):
                self.reading.bad_bytes(place)
            else:
                yield f"{self.reading.path}, {place}", line.strip().lstrip("\ufeff")

    def with_columns(self, records: Iterator[Record]) -> tuple[Columns | None, Iterator[Record]]:
        """The columns, if there is any record, and the records from their start."""
        first = first_records(records)
        rows = [row for _, row in first]
        if not rows and not self.reading.skipped:
            self.reading.skipped["file with no rows"] += 1
        names = list(dict.fromkeys(name for row in rows for name in row))
        return Columns(names, rows, self.reading) if rows else None, itertools.chain(first, records)

    def convert(self, records: Iterable[Record], make: Callable[[str, Any], Example]) -> Iterator[Example]:
        for place, record in records:
            try:
                yield make(f"{self.reading.path}, {place}", record)
            except BadRecordError as error:
                self.reading.bad_record(place, error.reason, error.fix)


def read_each(
    files: Sequence[SourceFile], config: FieldConfig, labelled: bool, read: Callable[[Source], Iterator[Example]]
) -> Iterator[Example]:
    said: set[str] = set()
    for file in files:
        with opened(file) as raw:
            source = Source(file, raw, config, labelled)
            for example in read(source):
                _log_notices(source.reading, said)
                yield example
        _log_notices(source.reading, said)
        for reason, count in source.reading.skipped.items():
            logger.warning("%s: skipped %d (%s)", file.path, count, reason)


def _log_notices(reading: Reading, said: set[str]) -> None:
    for notice in reading.notices:
        if notice not in said:
            said.add(notice)
            logger.warning("%s: %s", reading.path, notice)


def _json_rows(text: Text, reading: Reading) -> Iterator[Record]:
    if _SQUAD_OPENING.match(text.sample):
        values = member_records(text.stream, "data", reading)
    else:
        values = json_records(text.stream, text.sample, reading)
    entries = ((line, entry) for line, value in values for entry in _unwrap(value))
    previous = None
    for number, (line, entry) in enumerate(entries, 1):
        is_ambiguous = line == previous and not (isinstance(entry, dict) and entry.keys() & {"paragraphs", "qas"})
        place, previous = f"{line}, record {number}" if is_ambiguous else line, line
        if isinstance(entry, dict | str):
            yield place, entry if isinstance(entry, dict) else {"text": entry}
        else:
            reading.bad_record(place, "neither an object nor a text")


def _unwrap(value: Any) -> list[Any]:
    """The rows of an object that holds a whole table, or else the value alone."""
    if not isinstance(value, dict) or not value:
        return [value]
    if all(isinstance(column, dict) and column and all(map(str.isdecimal, column)) for column in value.values()):
        indices = next(iter(value.values()))  # as pandas writes by default
        return [{name: column.get(index) for name, column in value.items()} for index in indices]
    lists = [entry for entry in value.values() if isinstance(entry, list) and entry and isinstance(entry[0], dict)]
    is_wrapper = len(lists) == 1 and not KNOWN_NAMES.intersection(map(key, value))
    return lists[0] if is_wrapper and KNOWN_NAMES.intersection(map(key, lists[0][0])) else [value]
