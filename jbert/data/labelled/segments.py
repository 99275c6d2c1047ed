"""Read candidates, references and ratings: a segment on each line, or in each row of a table."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jbert.config import FieldConfig, ReadConfig
from jbert.config.values import Decimal
from jbert.data.checks.labels import MISSING, read_numbers
from jbert.data.labelled.columns import Columns
from jbert.data.labelled.source import Examples, Source
from jbert.data.labelled.values import BadRecordError, Row, id_in, list_of, text_in, written
from jbert.data.readers.fields import key
from jbert.data.readers.formats import Text, format_suffix
from jbert.data.readers.reader import Reader
from jbert.data.sentences import split_sentences
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError

log = logging.getLogger(__name__)

# Each kind's usual column names, without case, punctuation or a closing number. The first group is preferred.
_NAMES = {
    "candidate": (
        "candidate candidates hypothesis hypotheses hyp prediction predictions pred output systemoutput mt generated "
        "generatedtext",
        "translation summary caption text",
    ),
    "reference": ("reference references ref refs gold groundtruth", "target targets translation summary caption text"),
    "human": ("human humanscore humanrating rating ratings", "score scores label"),
}
_NUMBERED_NAMES = ("reference0", "reference1", "ref0", "ref1")
_HEADER_NAMES = (*(name for groups in _NAMES.values() for group in groups for name in group.split()), *_NUMBERED_NAMES)
_UNRATED = {"", "-", *MISSING}
_SEGMENT_IDS = "segid segmentid sentid sentenceid imageid exampleid"
_BY_POSITION = "To match the rows by their order, pass --id-field=none."


class Column(NamedTuple):
    """Where one kind of value is read from."""

    kind: str
    file: SourceFile
    field: str | None
    encoding: str | None
    id_field: str | None = None  # "none" matches rows by their order alone


class Cells(NamedTuple):
    """What one file has for one segment."""

    place: str
    values: list[str]
    id: str | None = None


class Segments(NamedTuple):
    """Each system's texts, lined up with their references and ratings."""

    systems: list[list[str]]
    references: list[list[str]]  # a list for each segment; empty if there are no references
    ratings: list[list[float]]  # a list for each system; empty if there are no ratings


def read_segments(
    candidates: Sequence[Column],
    references: Sequence[Column],
    ratings: Sequence[Column],
    decimal: Decimal | None = None,
) -> Segments:
    values = _of_one_length(_in_one_order({column: _read(column) for column in [*candidates, *references, *ratings]}))
    groups = zip(*(values[column] for column in references), strict=True)
    return Segments(
        [[cells.values[0] for cells in values[column]] for column in candidates],
        [[text for cells in group for text in cells.values] for group in groups],
        [_ratings(values[column], decimal) for column in ratings],
    )


def corpus_sentences(files: Sequence[SourceFile], config: ReadConfig) -> Iterator[str]:
    reader = Reader(config)
    for file in files:
        for document in reader.documents(file):
            yield from split_sentences(document)
    for notice, path in reader.notices.items():
        log.warning(f"{path}: {notice}")


def _in_one_order(values: dict[Column, list[Cells]]) -> dict[Column, list[Cells]]:
    ids = {
        column.file.path: [cells.id.strip() for cells in rows if cells.id is not None] or None
        for column, rows in values.items()
    }
    only_references = ids.keys() - {column.file.path for column in values if column.kind != "reference"}
    if not (matched := _matching_rows(ids, only_references)):
        return values
    return {
        column: [
            rows[numbers[0]]._replace(values=[value for number in numbers for value in rows[number].values])
            for numbers in matched[column.file.path]
        ]
        for column, rows in values.items()
    }


def _matching_rows(ids: Mapping[str, Sequence[str] | None], may_repeat: set[str]) -> dict[str, list[list[int]]]:
    """Return, for each file, the rows that go with each row of the first, or nothing if they are in one order.

    A file without ids has None. Those in `may_repeat` can have several rows for one id.
    """
    known = {path: file_ids for path, file_ids in ids.items() if file_ids is not None}
    if len({tuple(file_ids) for file_ids in known.values()}) < 2:
        return {}
    (first, order), *_ = known.items()
    if without := [path for path in ids if path not in known]:
        raise UserError(
            f"The files' ids are not in one order, and {without[0]} has none to match it by. "
            f"Give it an `id` column. {_BY_POSITION}"
        )
    matched = {}
    for path, file_ids in known.items():
        rows = defaultdict(list)
        for number, identifier in enumerate(file_ids):
            rows[identifier].append(number)
        repeated = next((identifier for identifier, numbers in rows.items() if len(numbers) > 1), None)
        if repeated is not None and path not in may_repeat:
            raise UserError(f"{path} has the id `{repeated}` more than once. Give each row its own. {_BY_POSITION}")
        if unmatched := sorted(rows.keys() ^ set(order)):
            has, lacks = (path, first) if unmatched[0] in rows else (first, path)
            raise UserError(
                f"{has} has the id `{unmatched[0]}` and {lacks} does not; they have {len(known[has]):,} and "
                f"{len(known[lacks]):,} rows. Give both the same ids. {_BY_POSITION}"
            )
        matched[path] = [rows[identifier] for identifier in order]
    log.warning(f"The files' rows are in different orders, so they are matched by id, in the order of {first}.")
    return matched


def _of_one_length(values: Mapping[Column, list[Cells]]) -> dict[Column, list[Cells]]:
    """Cut the files to one length. Blank lines at the end count only as far as another file has something there."""
    filled = {
        column: next((n for n in range(len(rows), 0, -1) if any(map(str.strip, rows[n - 1].values))), 0)
        for column, rows in values.items()
    }
    longest = max(filled, key=filled.__getitem__)
    if not (count := filled[longest]):
        raise UserError(f"{longest.file.path} has no text. Pass a file with a segment on each line, or a table.")
    for column, rows in values.items():
        if len(rows) < count:
            raise UserError(
                f"{column.file.path} has {len(rows):,} segments and {longest.file.path} has "
                f"{len(values[longest]):,}. Give every file one line or row for each segment, in the same order."
            )
    for path, extra in {column.file.path: len(rows) - count for column, rows in values.items()}.items():
        if extra:
            log.warning(f"{path}: {extra:,} blank line(s) at the end are not scored.")
    return {column: rows[:count] for column, rows in values.items()}


def _read(column: Column) -> list[Cells]:
    # The table reader knows a header by the names in these settings.
    config = FieldConfig(encoding=column.encoding, text_field=column.field, choice_fields=_HEADER_NAMES)
    return list(Examples([column.file], config, False, None, lambda source: _cells(source, column)))


def _cells(source: Source, column: Column) -> Iterator[Cells]:
    if source.reading.skipped.pop("empty file", None):
        count = len(source.opened.sample.splitlines())
        return (Cells(f"{column.file.path}, line {number + 1}", [""]) for number in range(count))
    if source.text and _has_plain_lines(source, source.text, column):
        return (Cells(place, [line]) for place, line in source.lines(source.text))
    columns, records = source.table(source.records(needs_every_row=False))
    names, index = _chosen(columns, column), _id_column(columns, column.id_field)

    def cells(place: str, row: Row) -> Cells:
        return Cells(place, _values(row, names, column.kind), (id_in(row, index) or "") if index else None)

    return source.convert(records, cells)


def _id_column(columns: Columns, named: str | None) -> str | None:
    if named:
        return None if named == "none" else columns.named(named, "--id-field")
    # pandas' `index` only counts the rows, so any other id comes first.
    return next(iter(columns.called("id") or columns.called(_SEGMENT_IDS)), columns.id)


def _has_plain_lines(source: Source, text: Text, column: Column) -> bool:
    if text.kind != "json":
        return text.kind == "other" and not _is_table(text.sample, column)
    # A model may generate JSON. Only a file's name, a setting or a field's name shows that it is a table.
    keys = {key(name).rstrip("0123456789") for name in re.findall(r'"([^"]*)"\s*:', text.sample.partition("\n")[0])}
    if format_suffix(column.file.path) or column.field or column.kind == "human":
        return False
    if not keys.isdisjoint(_NAMES[column.kind][0].split()):
        return False
    source.reading.notice(f"each line is scored whole, although it is JSON; --{column.kind}-field picks one field")
    return True


def _is_table(sample: str, column: Column) -> bool:
    """Return True if a file without a table's suffix has columns. Otherwise its tabs are part of its texts."""
    cells = sample.partition("\n")[0].split("\t")
    if column.field:
        return key(column.field) in map(key, cells) or (column.field.isdecimal() and len(cells) > 1)
    return (len(cells) > 1 or column.kind == "human") and any(key(cell) in _HEADER_NAMES for cell in cells)


def _chosen(columns: Columns, column: Column) -> list[str]:
    flag = f"--{column.kind}-field"
    if column.field:
        return [columns.named(column.field, flag)]
    for group in _NAMES[column.kind]:
        names = [name for name in columns.names if key(name).rstrip("0123456789") in group.split()]
        are_references = column.kind == "reference" and group == _NAMES["reference"][0]
        if len(names) > 1 and not are_references:
            raise columns.refusal(f"has several columns that could be meant ({', '.join(names)})", flag)
        if names:
            return names
    if len(others := [name for name in columns.names if name not in (columns.id, *columns.called(_SEGMENT_IDS))]) != 1:
        raise columns.refusal(f"has no column called `{column.kind}`", flag)
    return others


def _values(row: Row, names: Sequence[str], kind: str) -> list[str]:
    values = []
    for name in names:
        several: Any = list_of(row.get(name)) if kind == "reference" else None
        if several is not None and (isinstance(row[name], list) or all(isinstance(item, str) for item in several)):
            values += [written(item) or "" for item in several]
        elif name in row or (kind != "human" and len(names) == 1):
            values.append(text_in(row, name, labelled=False))
    if not values and kind == "reference" and not row.keys() & set(names):
        raise BadRecordError(f"`{names[0]}` is missing")
    return values or [""]


def _ratings(rows: Sequence[Cells], decimal: Decimal | None) -> list[float]:
    """Return the ratings as numbers, with NaN where a segment is not rated."""
    rated = {
        n: (row.place, row.values[0]) for n, row in enumerate(rows) if row.values[0].strip().lower() not in _UNRATED
    }
    numbers = dict(zip(rated, read_numbers(list(rated.values()), decimal, "rating"), strict=True))
    if unrated := len(rows) - len(rated):
        log.warning(f"{unrated:,} of {len(rows):,} segments are not rated, and are left out of the correlations.")
    return [numbers.get(number, math.nan) for number in range(len(rows))]
