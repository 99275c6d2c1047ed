"""Read candidates, references and ratings: a segment on each line, or in each row of a table."""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jbert.config import FieldConfig, ReadConfig
from jbert.data.corpus.sentences import split_sentences
from jbert.data.labelled.columns import Columns, key
from jbert.data.labelled.source import Source, read_each
from jbert.data.labelled.values import BadRecordError, Row, list_of, text_in, written
from jbert.data.readers import Reader, decoding
from jbert.data.readers.formats import opened, read_head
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
_ALL_NAMES = tuple(" ".join(group for groups in _NAMES.values() for group in groups).split())
_NUMBERED_NAMES = tuple(f"{name}{number}" for name in ("reference", "ref") for number in range(2))
_UNRATED = ("", "na", "n/a", "#n/a", "nan", "none", "null", "-")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,2})?")


class Column(NamedTuple):
    """Where one kind of value is read from."""

    kind: str
    file: SourceFile
    field: str | None
    encoding: str | None


class Segments(NamedTuple):
    """Each system's texts, lined up with their references and ratings."""

    systems: list[list[str]]
    references: list[list[str]]  # each segment's, or nothing at all
    ratings: list[list[float]]  # each system's, or nothing at all


def read_segments(candidates: Sequence[Column], references: Sequence[Column], ratings: Sequence[Column]) -> Segments:
    columns = [*candidates, *references, *ratings]
    values = _of_one_length({column: _read(column) for column in columns})
    groups = zip(*(values[column] for column in references), strict=True)
    return Segments(
        [[cells[0] for _, cells in values[column]] for column in candidates],
        [[text for _, cells in group for text in cells] for group in groups],
        [_ratings(values[column]) for column in ratings],
    )


def corpus_sentences(files: Sequence[SourceFile], config: ReadConfig) -> Iterator[str]:
    reader = Reader(config)
    for file in files:
        for document in reader.documents(file):
            yield from split_sentences(document)
    for notice, path in reader.notices.items():
        log.warning(f"{path}: {notice}")


Cells = tuple[str, list[str]]  # a segment's place, and its values


def _of_one_length(values: Mapping[Column, list[Cells]]) -> dict[Column, list[Cells]]:
    """Blank lines at the end are segments only as far as another file has something there."""
    filled = {
        column: next((n for n in range(len(rows), 0, -1) if any(map(str.strip, rows[n - 1][1]))), 0)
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
    names = (*_ALL_NAMES, *_NUMBERED_NAMES)
    config = FieldConfig(encoding=column.encoding, text_field=column.field, choice_fields=names)
    return list(read_each([column.file], config, False, lambda source: _cells(source, column)))


def _cells(source: Source, column: Column) -> Iterator[Cells]:
    if source.reading.skipped.pop("empty file", None):
        return _blank_lines(source, column.file)
    if source.text and source.text.kind == "other" and not _is_table(source.text.sample, column):
        return ((place, [line]) for place, line in source.lines(source.text))
    found, records = source.with_columns(source.records())
    if not found:
        return iter(())
    names = _chosen(_Columns(found.names, found.sample, found.reading), column)
    return source.convert(records, lambda place, row: (place, _values(row, names, column.kind)))


def _blank_lines(source: Source, file: SourceFile) -> Iterator[Cells]:
    with opened(file) as raw:
        head = read_head(raw)
    lines = head.decode(decoding.declared_encoding(head, source.reading) or "utf-8").splitlines()
    return ((f"{file.path}, line {number}", [""]) for number, _ in enumerate(lines, 1))


def _is_table(sample: str, column: Column) -> bool:
    """Whether a file whose name does not say so has columns. A text's tabs are otherwise part of it."""
    cells = sample.partition("\n")[0].split("\t")
    names = {*_ALL_NAMES, *_NUMBERED_NAMES}
    if column.field:
        return key(column.field) in map(key, cells) or (column.field.isdecimal() and len(cells) > 1)
    return (len(cells) > 1 or column.kind == "human") and not names.isdisjoint(map(key, cells))


class _Columns(Columns):
    def refusal(self, problem: str, setting: str) -> UserError:
        return UserError(
            f"{self.reading.path} {problem}. Its columns are: {', '.join(name[:40] for name in self.names[:50])}. "
            f"Say which to use, by name or by number from 1, with --{setting}-field=NAME."
        )


def _chosen(columns: _Columns, column: Column) -> list[str]:
    if column.field:
        return [columns.named(column.field, column.kind)]
    for group in _NAMES[column.kind]:
        names = [name for name in columns.names if key(name).rstrip("0123456789") in group.split()]
        are_references = column.kind == "reference" and group == _NAMES["reference"][0]
        if len(names) > 1 and not are_references:
            raise columns.refusal(f"has several columns that could be meant ({', '.join(names)})", column.kind)
        if names:
            return names
    if len(others := [name for name in columns.names if name != columns.id]) != 1:
        raise columns.refusal(f"has no column called `{column.kind}`", column.kind)
    return others


def _values(row: Row, names: Sequence[str], kind: str) -> list[str]:
    values = []
    for name in names:
        several: Any = list_of(row.get(name)) if kind == "reference" else None
        if several is not None and (isinstance(row[name], list) or all(isinstance(each, str) for each in several)):
            values += [written(each) or "" for each in several]
        elif name in row or (kind != "human" and len(names) == 1):
            values.append(text_in(row, name, labelled=False))
    if not values and kind == "reference" and not row.keys() & set(names):
        raise BadRecordError(f"`{names[0]}` is missing")
    return values or [""]


def _ratings(rows: Sequence[Cells]) -> list[float]:
    """NaN where a segment is not rated."""
    has_points, ratings = any("." in cells[0] for _, cells in rows), []
    for place, (cell,) in rows:
        text = cell.strip().lower().replace("−", "-")
        if text not in _UNRATED and (not _NUMBER.fullmatch(text) or (has_points and "," in text)):
            raise UserError(
                f"{place}: the rating `{cell[:40]}` is not a plain number. Write one as 0.5, or leave it out."
            )
        ratings.append(math.nan if text in _UNRATED else float(text.replace(",", ".")))
    if unrated := sum(map(math.isnan, ratings)):
        log.warning(f"{unrated:,} of {len(ratings):,} segments are not rated, and are left out of the correlations.")
    return ratings
