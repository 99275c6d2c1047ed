"""JSON Lines, and JSON arrays of any length."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from jbert.data.readers.decoding import numbered_lines
from jbert.data.readers.reading import MAX_NESTING, MAX_RECORD_SIZE, Reading, is_damaged
from jbert.data.readers.records import Record
from jbert.errors import UserError

_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_BLOCK = 2**18


def json_records(stream: TextIO, sample: str, reading: Reading) -> Iterator[Record]:
    """Records one to a line, or else the elements of an array or a run of indented objects."""
    return _lines(stream, reading) if is_json_lines(sample) else _ValueStream(stream, reading).records()


def is_json_lines(sample: str) -> bool:
    return not re.match(r"\s*(\[|\{\s*\n)", sample)


def member_records(stream: TextIO, key: str, reading: Reading) -> Iterator[Record]:
    """The elements of the array under one key of an object that may be too large to decode at once."""
    return _ValueStream(stream, reading).member_records(key)


def _lines(stream: TextIO, reading: Reading) -> Iterator[Record]:
    for place, line in numbered_lines(stream, reading):
        if is_damaged(line):
            reading.bad_bytes(place)
        elif line := line.strip().lstrip("\ufeff"):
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
        while character := self._peek():
            yield from self._array() if character == "[" else [self._value()]

    def member_records(self, key: str) -> Iterator[Record]:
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
                self._advance(end)
                return place, _shallow(value, place, self._reading)

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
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
