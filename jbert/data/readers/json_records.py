"""Read the rows of JSON files of any length: one to a line, in an array, by columns or in a wrapper."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from jbert.data.readers.decoding import BAD_BYTE, stripped_lines
from jbert.data.readers.fields import Schema
from jbert.data.readers.formats import format_suffix
from jbert.data.readers.reading import MAX_NESTING, Reading, Record
from jbert.data.sources.values import MAX_RECORD_SIZE
from jbert.errors import UserError

_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_WRAPPER_OPENING = re.compile(r'\s*\{\s*("version"\s*:[^,]*,\s*)?"data"\s*:\s*\[\s*\{')  # as in SQuAD
_WORD_LISTS = {"tokens", "words"}
_BLOCK = 2**18


def json_records(stream: TextIO, sample: str, schema: Schema, reading: Reading) -> Iterator[Record]:
    if has_a_row_to_a_line(sample):
        values = _lines(stream, reading)
    elif _WRAPPER_OPENING.match(sample):
        values = _ValueStream(stream, reading).member_records("data")
    else:
        values = _ValueStream(stream, reading).records()
    first = list(itertools.islice(values, 2))
    is_alone = len(first) == 1 and sample.lstrip().startswith("{") and format_suffix(reading.path) in ("", ".json")
    is_alone &= not reading.first_byte
    previous, number = None, 0
    for line, value in itertools.chain(first, values):
        for row in _rows(value, is_alone, schema):
            number += 1
            is_ambiguous = line == previous and not (isinstance(row, dict) and row.keys() & {"paragraphs", "qas"})
            yield f"{line}, record {number}" if is_ambiguous else line, row
            previous = line


def has_a_row_to_a_line(sample: str) -> bool:
    return not re.match(r"\s*(\[|\{\s*\n)", sample) and not _WRAPPER_OPENING.match(sample)


def _rows(value: Any, is_alone: bool, schema: Schema) -> list[Any]:
    """Return the rows of an object that holds a whole table, or else the value alone."""
    if not isinstance(value, dict) or not value:
        return [value]
    members, is_column = list(value.values()), schema.is_column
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


def _lines(stream: TextIO, reading: Reading) -> Iterator[Record]:
    for place, line in stripped_lines(stream, reading):
        if line:
            try:
                value = _DECODER.decode(line)
            except RecursionError:
                raise reading.too_deep(place) from None
            except ValueError:
                reading.bad_record(place, "not valid JSON, or cut short")
            else:
                yield place, _shallow(value, place, reading)


def _shallow(value: Any, place: str, reading: Reading) -> Any:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [entry for entry in level if isinstance(entry, dict | list)]
        if not containers:
            return value
        level = [child for entry in containers for child in (entry.values() if isinstance(entry, dict) else entry)]
    raise reading.too_deep(place)


class _ValueStream:
    """Decodes one value at a time from a window on the file."""

    def __init__(self, stream: TextIO, reading: Reading) -> None:
        self._stream, self._reading = stream, reading
        self._window, self._offset, self._line = "", 0, 1

    def records(self) -> Iterator[Record]:
        """Yield the elements of an array, or a run of indented objects."""
        while character := self._peek():
            yield from self._array() if character == "[" else [self._value()]

    def member_records(self, key: str) -> Iterator[Record]:
        """Yield the elements of the array under one key of an object that may be too large to decode at once."""
        while self._peek():
            separator = "{"
            while self._peek() != "}":
                self._expect(separator)
                _, name = self._value()
                self._expect(":")
                if name == key and self._peek() == "[":
                    yield from self._array()
                else:
                    self._value()
                separator = ","
            self._expect("}")

    def _expect(self, character: str) -> None:
        if self._peek() != character:
            raise self._malformed(self._line)
        self._advance(self._offset + 1)
        self._peek()

    def _array(self) -> Iterator[Record]:
        self._advance(self._offset + 1)
        while self._peek() != "]":
            yield self._value()
            if self._peek() == ",":
                self._advance(self._offset + 1)
            elif self._peek() != "]":
                raise self._malformed(self._line)
        self._advance(self._offset + 1)

    def _value(self) -> Record:
        place = f"line {self._line}"
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._offset)
            except RecursionError:
                raise self._reading.too_deep(place) from None
            except ValueError as error:
                position = getattr(error, "pos", self._offset)
                line = self._line + self._window.count("\n", self._offset, position)
                may_go_on = str(error).startswith("Unterminated") or position > len(self._window) - 16
                if len(self._window) - self._offset > MAX_RECORD_SIZE:
                    raise self._reading.too_large(place) from None
                if not (may_go_on and self._read_more()):
                    raise self._malformed(line) from None
            else:
                if not self._reading.skips_bad_records and (bad := self._window.find(BAD_BYTE, self._offset, end)) >= 0:
                    self._advance(bad)
                    self._reading.bad_bytes(f"line {self._line}")
                self._advance(end)
                return place, _shallow(value, place, self._reading)

    def _peek(self) -> str:
        """Return the next character that is not white space, or "" at the end of the file."""
        while True:
            space = _SPACE.match(self._window, self._offset)
            self._advance(space.end() if space else self._offset)
            if self._offset < len(self._window) or not self._read_more():
                return self._window[self._offset : self._offset + 1]

    def _advance(self, offset: int) -> None:
        self._line += self._window.count("\n", self._offset, offset)
        self._offset = offset

    def _read_more(self) -> bool:
        unread = self._window[self._offset :]
        block = self._stream.read(max(_BLOCK, min(len(unread), MAX_RECORD_SIZE - len(unread))))
        self._window, self._offset = unread + block, 0
        return bool(block)

    def _malformed(self, line: int) -> UserError:
        return UserError(
            f"{self._reading.path}, line {line}: not valid JSON, or cut short. "
            "Mend it: nothing after a break in a JSON array can be read."
        )
