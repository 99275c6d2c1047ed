"""Read sentences with a tag for each word."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jbert.config import FieldConfig
from jbert.data.checks.tags import spellings
from jbert.data.labelled import character_spans
from jbert.data.labelled.columns import SENTENCE_IDS, TAGS, TEXT, WORDS, Columns, Inputs
from jbert.data.labelled.conll import Sentence, conll_sentences, is_conll
from jbert.data.labelled.source import Examples, Source
from jbert.data.labelled.values import BadRecordError, Row, id_in, label_of, list_of, text_in, written
from jbert.data.readers.fields import is_prose, key
from jbert.data.readers.formats import Text, format_suffix
from jbert.data.readers.reading import Record
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError

_LINES_TO_INSPECT = 100


class TagExample(NamedTuple):
    """A sentence's words and their tags."""

    place: str
    document: int
    words: tuple[str, ...]
    tags: tuple[str, ...] | None
    id: str | None = None
    written: str | None = None  # the text that the words were found in

    def text_and_offsets(self) -> tuple[str, list[tuple[int, int]]]:
        """Return the text, and each word's start and end in it. Without a written text, spaces join the words."""
        text, offsets, end = self.written or " ".join(self.words), [], 0
        for word in self.words:
            start = text.index(word, end)
            offsets.append((start, end := start + len(word)))
        return text, offsets


def split_words(text: str) -> list[str]:
    return list(character_spans.WORD_OR_SIGN.findall(text))


def read_tags(
    files: Sequence[SourceFile], config: FieldConfig, labelled: bool, trained: Inputs | None = None
) -> Examples[TagExample]:
    documents = itertools.count()

    def read(source: Source) -> Iterator[TagExample]:
        document = -1
        for sentence in _checked(source):
            document = document if sentence.continues_document else next(documents)
            yield TagExample(sentence.place, document, *sentence[2:])

    return Examples(files, config, labelled, trained, read)


def _checked(source: Source) -> Iterable[Sentence]:
    if not source.labelled:
        return _read(source)
    sentences = list(_read(source))
    changed = spellings([(sentence.place, sentence.tags or ()) for sentence in sentences], source.reading)
    return [old._replace(tags=tuple(changed.get(tag, tag) for tag in old.tags or ())) for old in sentences]


def _read(source: Source) -> Iterator[Sentence]:
    text, path = source.text, source.reading.path
    if not text or text.kind in ("json", "wiki") or format_suffix(path) == ".csv" or _is_table(source, text):
        return _from_records(source)
    if not source.labelled and _has_sentence_lines(text):
        return _sentence_lines(source, text)
    if is_conll(text, path) or (source.labelled and "\n\n" in text.sample.strip()):
        return conll_sentences(source, text)
    if source.labelled:
        raise UserError(f"{path} has no tags. Put a word and its tag on each line, and a blank line after a sentence.")
    return _sentence_lines(source, text)


def _is_table(source: Source, text: Text) -> bool:
    """Return True if the file has a sentence in each row, or a word in each row with its sentence's number."""
    for line in text.first_lines():
        keys = set(map(key, re.split("[\t,;]", line)))
        if keys.intersection(WORDS[1].split()) and keys.intersection(SENTENCE_IDS.split()):
            return True
    first_line, _, rest = text.sample.lstrip().partition("\n")
    cells = first_line.split("\t")
    has_word_rows = any(key(cell) in WORDS[1].split() for cell in cells)
    if has_word_rows or not (text.kind == "table" or len(cells) > 1) or not source.schema.is_header(cells):
        return False
    # A first word such as "Review" is a header only beside a name, and not beside a tag.
    return f"\t{cells[-1]}\n" not in rest and not re.fullmatch(r"O|[BI]-.+", cells[-1])


def _tabbed_lines(text: Text) -> list[list[str]]:
    return [line.split("\t") for line in text.first_lines(_LINES_TO_INSPECT) if not line.startswith("#")]


def _has_sentence_lines(text: Text) -> bool:
    """Return True if the lines have tabs, and yet hold sentences and not words."""
    lines = _tabbed_lines(text)
    return "\t" in text.sample and 2 * sum(any(map(is_prose, cells)) for cells in lines) > len(lines)


def _sentence_lines(source: Source, text: Text) -> Iterator[Sentence]:
    """Yield the sentence on each line, which may follow an id and a tab."""
    lines = _tabbed_lines(text)
    has_ids = bool(lines) and all(len(cells) == 2 and not is_prose(cells[0]) for cells in lines)
    if not has_ids and any(len(cells) > 1 for cells in lines):
        source.reading.notice("each whole line is a text, tabs and all; under a header, only one column is")
    for place, line in source.lines(text):
        identifier, _, sentence = line.partition("\t") if has_ids else (None, "", line)
        yield Sentence(place, False, tuple(split_words(sentence)), None, identifier, sentence)


def _from_records(source: Source) -> Iterator[Sentence]:
    inline = ((place, character_spans.with_data_inline(row)) for place, row in source.records())
    columns, records = source.table(inline)
    named = source.config.label_field and source.labelled and columns.named(source.config.label_field, "label_field")
    if spans := character_spans.span_column(columns.sample, named or None):
        return _from_spans(source, columns, records, spans)
    words = columns.require("words", "text_field", WORDS)
    tags = columns.require("tags", "label_field", TAGS, [words]) if source.labelled else None
    source.inputs = columns.as_inputs(text_field=words, label_field=tags)
    is_running_text = not tags and key(words) not in " ".join(WORDS[:2]).split() and not columns.called(*TAGS)
    index = columns.id
    if key(words) in WORDS[1].split() and not any(list_of(row.get(words)) for row in columns.sample):
        records, index = _gather(records, columns), None  # an id there is a word's, not a sentence's

    def sentence(place: str, row: Row) -> Sentence:
        listed, text = list_of(row.get(words)), None
        if listed is None:
            text = text_in(row, words, source.labelled)
            listed = split_words(text) if is_running_text else _between_spaces(text)
        tokens = tuple(written(word) or "" for word in listed)
        labels = _tags(row.get(tags), len(tokens)) if tags else None
        return Sentence(place, False, tokens, labels, id_in(row, index), text)

    return source.convert(records, sentence)


def _from_spans(source: Source, columns: Columns, records: Iterator[Record], spans: str) -> Iterator[Sentence]:
    words = columns.require("text", "text_field", TEXT if columns.called(*TEXT) else ("data",), [spans])
    index = columns.id
    source.inputs = columns.as_inputs(text_field=words)

    def is_annotated(record: Record) -> bool:
        if source.labelled and not character_spans.is_annotated(record[1], spans):
            source.reading.skipped["not annotated"] += 1
            return False
        return True

    def sentence(place: str, row: Row) -> Sentence:
        text = text_in(row, words, source.labelled)
        tokens, tags = character_spans.tagged_words(text, row.get(spans) if source.labelled else None, source.reading)
        return Sentence(place, False, tokens, tags if source.labelled else None, id_in(row, index), text)

    return source.convert(filter(is_annotated, records), sentence)


def _between_spaces(text: str) -> list[str]:
    return re.findall(r"[^ \t\n]+", text)


def _tags(value: Any, count: int) -> tuple[str, ...]:
    listed = list_of(value)
    tags = tuple(map(label_of, _between_spaces(written(value) or "") if listed is None else listed))
    if len(tags) != count:
        raise BadRecordError("not one tag for each word", f"Give its {count} words as many tags (it has {len(tags)})")
    return tags


def _gather(records: Iterator[Record], columns: Columns) -> Iterator[Record]:
    """Join rows of one word each for as long as the sentence's number stays the same or is left empty."""
    numbers = columns.called(SENTENCE_IDS)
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
