"""Sentences with a tag for each word."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import regex

from jbert.config import FieldConfig
from jbert.data.labelled.columns import TAGS, WORDS, Columns, key
from jbert.data.labelled.conll import Sentence, conll_sentences, is_conll
from jbert.data.labelled.source import Source, read_each
from jbert.data.labelled.tables import is_header
from jbert.data.labelled.values import BadRecordError, Row, id_in, label_of, list_of, text_in, written
from jbert.data.readers.formats import format_suffix
from jbert.data.readers.records import Record
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError

_WORD_OR_SIGN = regex.compile(r"[^\s\p{P}\p{S}\p{Han}]+|(?!\s)\X")


class TagExample(NamedTuple):
    """A sentence's words and their tags."""

    place: str
    document: int
    words: tuple[str, ...]
    tags: tuple[str, ...] | None
    id: str | None = None


def split_words(text: str) -> list[str]:
    return list(_WORD_OR_SIGN.findall(text))


def read_tags(files: Sequence[SourceFile], config: FieldConfig, labelled: bool) -> Iterator[TagExample]:
    document = -1
    for sentence in read_each(files, config, labelled, _read):
        document += not sentence.continues_document
        yield TagExample(sentence.place, document, sentence.words, sentence.tags, sentence.id)


def _read(source: Source) -> Iterator[Sentence]:
    text, path = source.text, source.reading.path
    if not text or text.kind == "json" or format_suffix(path) == ".csv":
        return _from_records(source)
    cells = text.sample.lstrip().partition("\n")[0].split("\t")
    is_word_column = key(cells[0]) in WORDS[1].split()
    if (
        (text.kind == "table" or len(cells) > 1)
        and is_header(cells, source.config)
        and not is_word_column
        and _heads_table(cells, text.sample)
    ):
        return _from_records(source)
    if is_conll(text, path) or (source.labelled and "\n\n" in text.sample.strip()):
        return conll_sentences(source, text)
    if source.labelled:
        raise UserError(f"{path} has no tags. Put a word and its tag on each line, and a blank line after a sentence.")
    return (Sentence(place, False, tuple(split_words(line)), None) for place, line in source.lines(text))


def _heads_table(cells: list[str], sample: str) -> bool:
    """A first word such as "Review" is a header only beside a name, not beside a tag."""
    return f"\t{cells[-1]}\n" not in sample.lstrip().partition("\n")[2] and not re.fullmatch(r"O|[BI]-.+", cells[-1])


def _from_records(source: Source) -> Iterator[Sentence]:
    columns, records = source.with_columns(source.records())
    if not columns:
        return iter(())
    words = columns.require("words", "text_field", WORDS)
    tags = columns.require("tags", "label_field", TAGS, [words]) if source.labelled else None
    is_prose = not tags and key(words) in WORDS[2].split() and not columns.called(*TAGS)
    index = columns.id
    if key(words) in WORDS[1].split() and not any(list_of(row.get(words)) for row in columns.sample):
        records, index = _gather(records, columns), None  # an id there is a word's, not a sentence's

    def sentence(place: str, row: Row) -> Sentence:
        if (listed := list_of(row.get(words))) is None:
            text = text_in(row, words, source.labelled)
            listed = split_words(text) if is_prose else _between_spaces(text)
        found = tuple(written(word) or "" for word in listed)
        return Sentence(place, False, found, _tags(row.get(tags), len(found)) if tags else None, id_in(row, index))

    return source.convert(records, sentence)


def _between_spaces(text: str) -> list[str]:
    return re.findall(r"[^ \t\n]+", text)


def _tags(value: Any, count: int) -> tuple[str, ...]:
    listed = list_of(value)
    tags = tuple(map(label_of, _between_spaces(written(value) or "") if listed is None else listed))
    if len(tags) != count:
        raise BadRecordError("not one tag for each word", f"Give its {count} words as many tags (it has {len(tags)})")
    return tags


def _gather(records: Iterator[Record], columns: Columns) -> Iterator[Record]:
    """Rows of one word each, joined for as long as the sentence's number stays the same or is left empty."""
    numbers = columns.called("sentence sentenceid sentid sentenceidx")
    if len(numbers) != 1:
        raise UserError(
            f"{columns.reading.path} has a word to a row. Number the sentences in one column, `sentence_id`."
        )
    start, current = "", None
    rows: list[Row] = []
    for place, row in records:
        if not rows or row.get(numbers[0]) not in (None, "", current):
            if rows:
                yield start, {name: [row.get(name) for row in rows] for name in columns.names}
            start, current, rows = place, row.get(numbers[0]), []
        rows.append(row)
    yield start, {name: [row.get(name) for row in rows] for name in columns.names}
