"""CSV and TSV, as programs and spreadsheets save them."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TextIO

from jbert.data.readers.reading import MAX_RECORD_SIZE, Reading, is_damaged
from jbert.data.readers.records import RECORDS_TO_INSPECT, Record, joined_fields, named_field
from jbert.data.sentences import ENDS_SENTENCE

_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold
_ROWS_ABOVE_HEADER = 20


class Table(NamedTuple):
    """One way to read a delimited file, and how well it fits."""

    delimiter: str
    quoted: bool
    header_row: int
    header: list[str]
    fit: tuple[bool, float, int]  # whether the header has a known name; the share of regular rows; the columns


def find_table(sample: str, is_header: Callable[[list[str]], bool]) -> Table | None:
    """The dialect in which the file's beginning reads best."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_SIZE))
    # Tab-separated files are often written with no quoting at all, and then a quote is just text.
    dialects = [("\t", True), ("\t", False), (",", True), (";", True), ("|", True), (_ONE_COLUMN, True)]
    tables = [table for dialect in dialects if (table := _inspect(sample, *dialect, is_header))]
    return max(tables, key=lambda table: table.fit, default=None)


def names_text(row: list[str], reading: Reading) -> bool:
    """Whether a row is the header of a corpus's table."""
    return named_field(row, reading) is not None or bool(joined_fields(reading.config.text_field, row))


def delimited_records(stream: TextIO, sample: str, reading: Reading) -> Iterator[Record]:
    table = find_table(sample, lambda row: names_text(row, reading))
    if not table:
        return
    names = [name.strip() or f"column {index + 1}" for index, name in enumerate(table.header)]
    first_row = table.header_row + 1
    if not table.fit[0] and any(map(is_sentence, names)):
        reading.notice("no header row, so the first row is read as text too")
        names, first_row = [f"column {index + 1}" for index in range(len(names))], table.header_row

    for place, row in sound_rows(stream, table, first_row, reading):
        if any(cell.strip() for cell in row) and row != names:  # joined files repeat their header
            yield place, dict(zip(names, row, strict=False))


def sound_rows(stream: TextIO, table: Table, first_row: int, reading: Reading) -> Iterator[tuple[str, list[str]]]:
    for line, row in itertools.islice(_rows(stream, table, reading), first_row, None):
        place = f"line {line}"
        if row is None:
            reading.bad_record(place, "a quote is misplaced or never closed")
        elif any(map(is_damaged, row)):
            reading.bad_bytes(place)
        elif any(cell.strip() for cell in row[len(table.header) :]):
            reading.bad_record(
                place, "more cells than the header has", "Put quotes round text that holds the delimiter"
            )
        else:
            yield place, row


def is_sentence(cell: str) -> bool:
    return len(cell.split()) > 5 or (len(cell) > 12 and bool(ENDS_SENTENCE.match(cell)))


def parse_rows(lines: Iterable[str], delimiter: str, quoted: bool) -> Iterator[list[str] | None]:
    """Rows, with None in place of each that cannot be parsed."""
    parser = csv.reader(
        lines, delimiter=delimiter, quotechar='"' if quoted else None, strict=True, skipinitialspace=True
    )
    while True:
        try:
            yield next(parser)
        except StopIteration:
            return
        except csv.Error:
            yield None


def _inspect(sample: str, delimiter: str, quoted: bool, is_header: Callable[[list[str]], bool]) -> Table | None:
    """How well the file's beginning reads in one dialect."""
    rows = list(itertools.islice(parse_rows(io.StringIO(sample), delimiter, quoted), 10 * RECORDS_TO_INSPECT))
    if len(rows) > 2 and not sample.endswith("\n"):
        rows.pop()  # the sample may have cut it
    filled = {index: row for index, row in enumerate(rows) if row is None or any(cell.strip() for cell in row)}
    widths = Counter(len(row) for row in filled.values() if row)
    if not widths:
        return None
    top = [(index, row) for index, row in itertools.islice(filled.items(), _ROWS_ABOVE_HEADER) if row]
    usual = max(widths, key=lambda width: (widths[width], width))
    named = [(index, row) for index, row in top if is_header(row)]
    # A title has one cell, even where a spreadsheet padded its row to the table's width.
    regular = [(index, row) for index, row in top if len(row) == usual and sum(map(bool, row)) >= min(usual, 2)]
    if not top:
        return None
    header_row, header = (named or regular or top)[0]
    if len(header) == 1 and delimiter != _ONE_COLUMN:
        return None
    body = [row for index, row in filled.items() if index >= header_row]
    share = sum(row is not None and len(row) == len(header) for row in body) / len(body)
    if delimiter == _ONE_COLUMN and not named:
        share /= 2  # every file reads as one column
    return Table(delimiter, quoted, header_row, header, (bool(named), share, len(header)))


def _rows(stream: TextIO, table: Table, reading: Reading) -> Iterator[tuple[int, list[str] | None]]:
    """Each row with the line that it starts on."""
    lines_read, first_line, size = 0, 1, 0

    def lines() -> Iterator[str]:
        nonlocal lines_read, size
        while line := stream.readline(MAX_RECORD_SIZE + 1):
            lines_read, size = lines_read + 1, size + len(line)
            if size > MAX_RECORD_SIZE:
                raise reading.too_large(f"line {first_line}")
            yield line

    for row in parse_rows(lines(), table.delimiter, table.quoted):
        yield first_line, row
        first_line, size = lines_read + 1, 0
