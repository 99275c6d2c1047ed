"""Recognise the names of fields, and find those that hold text, whatever format the records came from."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jbert.data.readers.reading import MAX_DOCUMENT_CHARACTERS, Record, is_damaged
from jbert.data.sentences import ENDS_SENTENCE

_RECORDS_TO_INSPECT = 100
_NUMBER = re.compile(r"\s*-?[\d.]+\s*")


class Schema(NamedTuple):
    """The columns that a command looks for. They tell a header from data, and a JSON row from its wrapper."""

    named: Sequence[str]  # by settings
    usual: Collection[str]  # as keys
    is_corpus: bool = False  # only the text is needed, and no row has to line up with a label or an output

    def is_column(self, name: str) -> bool:
        return key(name) in self.usual or key(name) in map(key, self.named)

    def is_header(self, row: Sequence[str]) -> bool:
        if self.is_corpus:
            return any(named_field(row, name) is not None for name in self.named)
        keys = set(map(key, row))
        if keys & {key(name) for name in self.named if not name.isdecimal()}:
            return True
        # A label such as "question" beside a sentence does not make a header.
        return len(keys.intersection(self.usual)) > looks_like_data(row)


def key(name: str) -> str:
    """Return a name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def named_field(names: Iterable[str], setting: str | None) -> str | None:
    """Return the field that the setting names, or without one the field called "text", in any case."""
    setting = setting or "text"
    matches = [name for name in names if name.strip().casefold() == setting.strip().casefold()]
    return setting if setting in matches else next(iter(matches), None)


def joined_fields(setting: str | None, names: Iterable[str]) -> list[str]:
    """Return the fields that a setting such as `title,body` names, if it names several and all are there."""
    known = {name.strip().casefold(): name for name in names}
    parts = [part.strip().casefold() for part in (setting or "").split(",")]
    if len(parts) < 2 or (setting or "").strip().casefold() in known or not known.keys() >= set(parts):
        return []
    return [known[part] for part in parts]


def prose_fields(sample: Sequence[Mapping[str, Any]], names: Iterable[str]) -> list[str]:
    """Return the fields in which most of the texts are prose."""
    columns = {name: [as_text(row.get(name)) for row in sample] for name in names}
    texts = {name: [text for text in column if text and not is_damaged(text)] for name, column in columns.items()}
    return [name for name, column in texts.items() if sum(map(is_prose, column)) > len(column) / 2]


def is_prose(text: str) -> bool:
    """Return True for several words, and False for an id, a label, a date or a link."""
    return sum(map(str.isalpha, text[:200])) >= 4 and (" " in text.strip() or (len(text) > 8 and not text.isascii()))


def is_sentence(cell: str) -> bool:
    return len(cell.split()) > 5 or (len(cell) > 12 and bool(ENDS_SENTENCE.match(cell)))


def looks_like_data(row: Sequence[str]) -> bool:
    return any(is_sentence(cell) or _NUMBER.fullmatch(cell) for cell in row)


def as_text(value: Any) -> str | None:
    """Return a string, bytes or a list of paragraphs as one text, and None for any other value."""
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, list) and all(isinstance(paragraph, str) for paragraph in value):
        return "\n".join(value)
    return value if isinstance(value, str) else None


def first_records(records: Iterator[Record]) -> list[Record]:
    """Take enough records from the iterator to choose fields by."""
    sample, size = [], 0
    for record in records:
        sample.append(record)
        values = record[1].values() if isinstance(record[1], dict) else [record[1]]
        size += sum(len(value) for value in values if isinstance(value, str | bytes | list))
        if len(sample) == _RECORDS_TO_INSPECT or size > MAX_DOCUMENT_CHARACTERS:
            break
    return sample
