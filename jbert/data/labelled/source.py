"""Make examples from the records of several files, and log what was assumed and skipped."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from jbert.config import FieldConfig
from jbert.data.checks.rows import data_rows
from jbert.data.labelled.columns import KNOWN_NAMES, Columns, Inputs, field_settings
from jbert.data.labelled.values import BadRecordError, Row, written
from jbert.data.readers.decoding import stripped_lines
from jbert.data.readers.fields import Schema, first_records, joined_fields
from jbert.data.readers.formats import Text
from jbert.data.readers.reading import Reading, Record
from jbert.data.readers.records import OpenFile, open_file
from jbert.data.sources.file import SourceFile

log = logging.getLogger(__name__)

Example = TypeVar("Example")

_JOINABLE = ("text_field", "pair_field", "question_field")


class _NoRowsError(Exception):
    """The file has no rows, so it gives no examples and the next file is read."""


class Source:
    """One open file of examples, with or without their labels."""

    def __init__(self, opened: OpenFile, config: FieldConfig, labelled: bool, trained: Inputs) -> None:
        self.opened, self.file, self.text, self.reading = opened, opened.file, opened.text, opened.reading
        self.config, self.labelled, self.trained = config, labelled, trained
        self.schema = Schema(field_settings(config, trained), KNOWN_NAMES)
        self.inputs: dict[str, Any] = {}  # the columns that the task's reader has chosen

    def records(self, needs_every_row: bool = True) -> Iterator[Record]:
        """Return the file's rows. Rows of units and totals stay only in unlabelled input that needs every row."""
        records = self.opened.records(self.schema)
        if self.opened.format in ("table", "other"):
            return data_rows(records, self.reading, leave_out=self.labelled or not needs_every_row)
        return self._objects(records) if self.opened.format == "json" else records

    def _objects(self, records: Iterator[Record]) -> Iterator[Record]:
        for place, row in records:
            if not isinstance(row, dict | str):
                self.reading.bad_record(place, "neither an object nor a text")
            elif isinstance(row, str):
                yield place, {"text": row}
            elif self.labelled and "_input_hash" in row and row.get("answer") in ("reject", "ignore"):
                self.reading.skipped["rejected or ignored in Prodigy"] += 1
            else:
                yield place, row

    def lines(self, text: Text) -> Iterator[tuple[str, str]]:
        """Yield each line with its place, blank ones too. They are counted as `wc -l` and sacreBLEU count them."""
        if text.has_line_feeds:
            text.stream.reconfigure(newline="\n")
        for place, line in stripped_lines(text.stream, self.reading):
            yield f"{self.reading.path}, {place}", line

    def table(self, records: Iterator[Record] | None = None) -> tuple[Columns, Iterator[Record]]:
        """Return the columns and the records, by default the file's. If there are none, `Examples` moves on."""
        records = self.records() if records is None else records
        if not (first := first_records(records)):
            if not self.reading.skipped:
                self.reading.skipped["file with no rows"] += 1
            raise _NoRowsError
        rows, records = [row for _, row in first], itertools.chain(first, records)
        names = list(dict.fromkeys(name for row in rows for name in row))
        settings = [getattr(self.config, setting) or self.trained.get(setting) for setting in _JOINABLE]
        if joined := {str(name): parts for name in settings if (parts := joined_fields(name, names))}:
            names, records = names + list(joined), self._with_joined(records, joined)
        return Columns(names, rows, self.reading, self.trained, names[:1] != ["column 1"]), records

    def convert(self, records: Iterable[Record], make: Callable[[str, Any], Example]) -> Iterator[Example]:
        """Yield `make(place, record)` for each record. If that raises BadRecordError, it is refused or skipped."""
        for place, record in records:
            try:
                yield make(f"{self.reading.path}, {place}", record)
            except BadRecordError as error:
                self.reading.bad_record(place, error.reason, error.fix)

    def _with_joined(self, records: Iterable[Record], joined: dict[str, list[str]]) -> Iterator[Record]:
        """Add a column such as `title,body`, which holds those two with a space between."""

        def extended(place: str, row: Row) -> Record:
            texts = {name: [written(row.get(part)) for part in parts] for name, parts in joined.items()}
            columns = {name: " ".join(filter(None, parts)) for name, parts in texts.items()}
            return place.removeprefix(f"{self.reading.path}, "), row | columns

        return self.convert(records, extended)


class Examples(Iterator[Example]):
    """The examples that `read` makes of several files. Once the first is read, `inputs` names its columns."""

    def __init__(
        self,
        files: Sequence[SourceFile],
        config: FieldConfig,
        labelled: bool,
        trained: Inputs | None,
        read: Callable[[Source], Iterable[Example]],
    ) -> None:
        self.inputs: dict[str, Any] = {}
        self._logged: set[str] = set()

        def examples() -> Iterator[Example]:
            for file in files:
                reading = Reading(file.path, config, may_skip=labelled)
                with open_file(file, reading) as opened, contextlib.suppress(_NoRowsError):
                    source = Source(opened, config, labelled, trained or self.inputs)  # read it as the first was
                    for example in read(source):
                        self.inputs = self.inputs or source.inputs
                        self._log_notices(reading)
                        yield example
                self._log_notices(reading)
                for reason, count in reading.skipped.items():
                    log.warning("%s: skipped %d (%s)", file.path, count, reason)

        self._examples = examples()

    def __next__(self) -> Example:
        return next(self._examples)

    def _log_notices(self, reading: Reading) -> None:
        for notice in reading.notices:
            if notice not in self._logged:
                self._logged.add(notice)
                log.warning("%s: %s", reading.path, notice)
