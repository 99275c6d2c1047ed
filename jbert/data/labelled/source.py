"""One file as rows or as lines, and the account of what was assumed and skipped."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, TypeVar

from jbert.config import FieldConfig
from jbert.data.checks.rows import data_rows
from jbert.data.labelled.columns import KNOWN_NAMES, Columns, Inputs, field_settings, key
from jbert.data.labelled.tables import table_records
from jbert.data.labelled.values import BadRecordError, Row, written
from jbert.data.readers import decoding
from jbert.data.readers.formats import COLUMNAR, Text, as_text, opened, read_head
from jbert.data.readers.json_tables import json_rows
from jbert.data.readers.reading import Reading, is_damaged
from jbert.data.readers.records import Record, first_records, joined_fields
from jbert.data.sources.file import SourceFile

logger = logging.getLogger(__name__)

Example = TypeVar("Example")

_JOINABLE = ("text_field", "pair_field", "question_field")


class Source:
    """One open file of labelled data."""

    def __init__(self, file: SourceFile, raw: BinaryIO, config: FieldConfig, labelled: bool, trained: Inputs) -> None:
        self.file, self.config, self.labelled, self.trained = file, config, labelled, trained
        self.inputs: dict[str, Any] = {}  # what its reader has made of it
        self.reading = Reading(file.path, config, Counter(), {}, may_skip=labelled)
        self.text: Text | None = None
        self._records: Iterator[Record] = iter(())
        if file.decode_records:
            self._records = ((f"record {number}", row) for number, row in enumerate(file.decode_records(file), 1))
        elif COLUMNAR.match(head := read_head(raw)):
            from jbert.data.readers.columnar import whole_records

            self._records = whole_records(decoding.decompress(raw), head, self.reading)
        else:
            self.text = as_text(file, raw, head, self.reading)

    @property
    def named_columns(self) -> list[str]:
        return field_settings(self.config, self.trained)

    def records(self, needs_every_row: bool | None = None) -> Iterator[Record]:
        """Input for prediction needs every row, even one of totals."""
        if not self.text:
            return self._records
        if self.text.kind == "json":
            return self._json_records(self.text)
        records = table_records(self.file, self.text, self.named_columns, self.reading)
        leave_out = self.labelled if needs_every_row is None else not needs_every_row
        return data_rows(records, self.reading, leave_out)

    def _json_records(self, text: Text) -> Iterator[Record]:
        known = KNOWN_NAMES | set(map(key, self.named_columns))
        for place, row in json_rows(text, self.reading, lambda name: key(name) in known):
            if not isinstance(row, dict | str):
                self.reading.bad_record(place, "neither an object nor a text")
            elif isinstance(row, str):
                yield place, {"text": row}
            elif self.labelled and _is_declined(row):
                self.reading.skipped["rejected or ignored in Prodigy"] += 1
            else:
                yield place, row

    def lines(self, text: Text) -> Iterator[tuple[str, str]]:
        """Each line of a plain text, blank ones too. They are counted as `wc -l` and sacreBLEU count them."""
        if text.has_line_feeds:
            text.stream.reconfigure(newline="\n")
        for place, line in decoding.numbered_lines(text.stream, self.reading):
            if is_damaged(line):
                self.reading.bad_bytes(place)
            else:
                yield f"{self.reading.path}, {place}", line.strip().lstrip("\ufeff")

    def with_columns(self, records: Iterator[Record]) -> tuple[Columns | None, Iterator[Record]]:
        """The columns, if there is any record, and the records from their start."""
        first = first_records(records)
        if not first and not self.reading.skipped:
            self.reading.skipped["file with no rows"] += 1
        rows, records = [row for _, row in first], itertools.chain(first, records)
        names = list(dict.fromkeys(name for row in rows for name in row))
        wanted = [getattr(self.config, setting) or self.trained.get(setting) for setting in _JOINABLE]
        if joined := {str(name): parts for name in wanted if (parts := joined_fields(name, names))}:
            names, records = names + list(joined), self._with_joined(records, joined)
        return Columns(names, rows, self.reading, self.trained, names[:1] != ["column 1"]) if rows else None, records

    def convert(self, records: Iterable[Record], make: Callable[[str, Any], Example]) -> Iterator[Example]:
        for place, record in records:
            try:
                yield make(f"{self.reading.path}, {place}", record)
            except BadRecordError as error:
                self.reading.bad_record(place, error.reason, error.fix)

    def _with_joined(self, records: Iterable[Record], joined: dict[str, list[str]]) -> Iterator[Record]:
        """With a column such as `title,body`, which holds those two with a space between."""
        for place, row in records:
            try:
                texts = {name: [written(row.get(part)) for part in parts] for name, parts in joined.items()}
            except BadRecordError as error:
                self.reading.bad_record(place, error.reason, error.fix)
            else:
                yield place, row | {name: " ".join(filter(None, own)) for name, own in texts.items()}


def _is_declined(row: Row) -> bool:
    return "_input_hash" in row and row.get("answer") in ("reject", "ignore")


class Examples(Iterator[Example]):
    """The examples of several files, and once the first is read, the `inputs` that it was read by."""

    def __init__(
        self,
        files: Sequence[SourceFile],
        config: FieldConfig,
        labelled: bool,
        trained: Inputs | None,
        read: Callable[[Source], Iterable[Example]],
    ) -> None:
        self.inputs: dict[str, Any] = {}
        self._said: set[str] = set()
        self._stream = self._read_each(files, config, labelled, trained or {}, read)

    def __next__(self) -> Example:
        return next(self._stream)

    def _read_each(
        self,
        files: Sequence[SourceFile],
        config: FieldConfig,
        labelled: bool,
        trained: Inputs,
        read: Callable[[Source], Iterable[Example]],
    ) -> Iterator[Example]:
        for file in files:
            with opened(file) as raw:
                # Later files are read as the first was.
                source = Source(file, raw, config, labelled, trained or self.inputs)
                for example in read(source):
                    self.inputs = self.inputs or source.inputs
                    self._log_notices(source.reading)
                    yield example
            self._log_notices(source.reading)
            for reason, count in source.reading.skipped.items():
                logger.warning("%s: skipped %d (%s)", file.path, count, reason)

    def _log_notices(self, reading: Reading) -> None:
        for notice in reading.notices:
            if notice not in self._said:
                self._said.add(notice)
                logger.warning("%s: %s", reading.path, notice)
