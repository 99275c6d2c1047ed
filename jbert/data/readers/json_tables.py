"""The rows of a JSON file, however the table is laid out: by rows, by columns or in a wrapper."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from jbert.data.readers.formats import Text, format_suffix
from jbert.data.readers.json_records import is_json_lines, json_records, member_records
from jbert.data.readers.reading import Reading
from jbert.data.readers.records import Record

_WRAPPER_OPENING = re.compile(r'\s*\{\s*("version"\s*:[^,]*,\s*)?"data"\s*:\s*\[\s*\{')  # as SQuAD's
_WORD_LISTS = {"tokens", "words"}


def json_rows(text: Text, reading: Reading, is_column: Callable[[str], bool]) -> Iterator[Record]:
    """`is_column` knows the names that a row may have, by which a row is told from a wrapper."""
    if _WRAPPER_OPENING.match(text.sample):
        values = member_records(text.stream, "data", reading)
    else:
        values = json_records(text.stream, text.sample, reading)
    first = list(itertools.islice(values, 2))
    is_alone = len(first) == 1 and text.sample.lstrip().startswith("{") and format_suffix(reading.path) in ("", ".json")
    is_alone &= not reading.first_byte
    previous, number = None, 0
    for line, value in itertools.chain(first, values):
        for row in _rows(value, is_alone, is_column):
            number += 1
            is_ambiguous = line == previous and not (isinstance(row, dict) and row.keys() & {"paragraphs", "qas"})
            yield f"{line}, record {number}" if is_ambiguous else line, row
            previous = line


def has_a_row_to_a_line(text: Text) -> bool:
    return is_json_lines(text.sample) and not _WRAPPER_OPENING.match(text.sample)


def _rows(value: Any, is_alone: bool, is_column: Callable[[str], bool]) -> list[Any]:
    """The rows of an object that holds a whole table, or else the value alone."""
    if not isinstance(value, dict) or not value:
        return [value]
    members = list(value.values())
    if all(isinstance(column, dict) and column and all(map(str.isdecimal, column)) for column in members):
        return [{name: column.get(index) for name, column in value.items()} for index in members[0]]  # pandas' default
    tables = [entry for entry in members if isinstance(entry, list) and entry and isinstance(entry[0], dict)]
    if len(tables) == 1 and not any(map(is_column, value)) and any(map(is_column, tables[0][0])):
        return tables[0]
    if not is_alone:
        return [value]
    if all(isinstance(row, dict) and any(map(is_column, row)) for row in members) and not any(map(is_column, value)):
        return [{"id": index, **row} for index, row in value.items()]
    if not all(isinstance(column, list) for column in members):
        return [value]
    if {"columns", "data"} <= value.keys() <= {"columns", "index", "data"}:  # pandas' "split"
        return [dict(zip(map(str, value["columns"]), row, strict=False)) for row in value["data"]]
    is_one_sentence = any(isinstance(word, str) for name in _WORD_LISTS & value.keys() for word in value[name])
    if len(set(map(len, members))) == 1 and not is_one_sentence:
        return [dict(zip(value, row, strict=True)) for row in zip(*members, strict=True)]
    return [value]
