"""A text or a pair of texts, with a class, several classes or a number."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jbert.config import FieldConfig
from jbert.data.labelled.columns import LABEL, PAIRS, TEXT, Columns
from jbert.data.labelled.source import Source, read_each
from jbert.data.labelled.tables import is_header
from jbert.data.labelled.values import Row, id_in, label_of, text_in
from jbert.data.readers.records import prose_fields
from jbert.data.sources.file import SourceFile


class TextExample(NamedTuple):
    """A text or a pair of texts, and its label."""

    place: str
    id: str | None
    text: str
    pair: str | None
    label: str | tuple[str, ...] | None


def read_texts(files: Sequence[SourceFile], config: FieldConfig, labelled: bool) -> Iterator[TextExample]:
    return read_each(files, config, labelled, _read)


def _read(source: Source) -> Iterator[TextExample]:
    config, labelled = source.config, source.labelled
    if source.text and source.text.kind == "other" and not labelled and not config.pair_field:
        cells = source.text.sample.partition("\n")[0].split("\t")
        if len(cells) == 1 or not (config.text_field or is_header(cells, config)):
            if len(cells) > 1:
                source.reading.notice("each whole line is a text, tabs and all; text_field picks a column by number")
            return (TextExample(place, None, line, None, None) for place, line in source.lines(source.text))

    columns, records = source.with_columns(source.records())
    if not columns:
        return iter(())
    text, pair = _text_columns(columns, config)
    label, index = _label_column(columns, config, [text, pair]) if labelled else None, columns.id

    def example(place: str, row: Row) -> TextExample:
        second = text_in(row, pair, labelled) if pair else None
        first = text_in(row, text, labelled)
        return TextExample(place, id_in(row, index), first, second, _label(row, label) if label else None)

    return source.convert(records, example)


def _text_columns(columns: Columns, config: FieldConfig) -> tuple[str, str | None]:
    found = ([columns.called(name) for name in names.split()] for names in PAIRS)
    pairs = [(first, second) for firsts, seconds in found for first in firsts for second in seconds]
    if config.pair_field:
        pair = columns.named(config.pair_field, "pair_field")
        firsts = " ".join(names.split()[0] for names in PAIRS)
        return columns.require("text", "text_field", [f"{firsts} {TEXT[1]}"], [pair]), pair
    if pairs and config.text_field:
        columns.reading.notice("text_field is set and pair_field is not, so each example is one text")
    elif pairs:
        if len(pairs) > 1 or set(columns.called(TEXT[0])) - set(pairs[0]):
            raise columns.refusal("has several texts, and needs text_field and, for a pair, pair_field", "text_field")
        return pairs[0]
    if text := columns.find("text_field", TEXT):
        return text, None
    prose = prose_fields(columns.sample, columns.names) if len(columns.names) > 1 else columns.names
    prose = [name for name in prose if name not in columns.called(*LABEL)]
    if len(prose) != 1:
        raise columns.refusal("has no column that is plainly the text", "text_field")
    columns.reading.notice(f"`{prose[0]}` is the only column of text, so it is used")
    return prose[0], None


def _label_column(columns: Columns, config: FieldConfig, taken: list[str | None]) -> str:
    others = [name for name in columns.names if name not in taken]
    if not config.label_field and len(others) == 1 and columns.names[0] == "column 1":
        columns.reading.notice(f"`{others[0]}` is the only other column, so it is the label")
        return others[0]
    return columns.require("label", "label_field", LABEL, taken)


def _label(row: Row, column: str) -> str | tuple[str, ...]:
    value = row.get(column)
    if isinstance(value, list):
        return tuple(map(label_of, value))
    return label_of(None if (column, value) == ("gold_label", "-") else value)  # where SNLI's raters disagreed
