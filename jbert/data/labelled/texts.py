"""Read texts or pairs of texts, with a class, several classes or a number."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from jbert.config import FieldConfig
from jbert.data.checks.labels import FASTTEXT_PREFIX, Label, bit_of, is_numeral, read_numbers
from jbert.data.labelled.columns import KNOWN_NAMES, LABEL, PAIRS, QUERIES_WITH_TEXTS, TEXT, Columns, Inputs
from jbert.data.labelled.labels import read_labels
from jbert.data.labelled.source import Examples, Source
from jbert.data.labelled.values import BadRecordError, Row, id_in, label_of, text_in, written
from jbert.data.readers.fields import Schema, joined_fields, prose_fields
from jbert.data.readers.formats import Text, format_suffix
from jbert.data.readers.reading import option
from jbert.data.sources.file import SourceFile
from jbert.data.sources.splits import listed
from jbert.data.sources.values import MAX_RECORD_SIZE
from jbert.errors import UserError

log = logging.getLogger(__name__)

_FASTTEXT_LABEL = re.compile(rf"(?<![^\s,;])({FASTTEXT_PREFIX}[^\s,;]+)[\s,;]*")
_UNLABELLED_FOLDERS = ("unsup", "unlabeled", "unlabelled")


class TextExample(NamedTuple):
    """A text or a pair of texts, and its label."""

    place: str
    id: str | None
    text: str
    pair: str | None
    label: Label | None


def read_texts(
    files: Sequence[SourceFile], config: FieldConfig, labelled: bool, trained: Inputs | None = None
) -> Examples[TextExample]:
    if labelled and (texts := _class_files(files)):
        return Examples(texts, config, labelled, trained, _whole_file)
    if not labelled and (trained or {}).get("files") and all(map(_is_plain_in_folder, files)):
        log.info("As in training, each file of the folder is one text.")
        return Examples(files, config, labelled, trained, _whole_file)
    return Examples(files, config, labelled, trained, _checked)


class RowExample(NamedTuple):
    """A text or a pair of texts, with all the columns of its row."""

    place: str
    id: str | None
    text: str
    pair: str | None
    row: Row


def read_rows(
    files: Sequence[SourceFile], config: FieldConfig, labelled: bool, trained: Inputs | None = None
) -> Examples[RowExample]:
    return Examples(files, config, labelled, trained, _with_rows)


def _with_rows(source: Source) -> Iterator[RowExample]:
    if not source.labelled:
        return (RowExample(*example[:4], {}) for example in _read(source))
    columns, records = source.table()
    (first, pair), index = _text_columns(columns, source.config), columns.id
    source.inputs = columns.as_inputs(text_field=first, pair_field=pair) | {"pairs": bool(pair)}

    def example(place: str, row: Row) -> RowExample:
        cells = {name: written(value) if isinstance(value, bytes) else value for name, value in row.items()}
        second = text_in(row, pair, True) if pair else None
        return RowExample(place, id_in(row, index), text_in(row, first, True), second, cells)

    return source.convert(records, example)


def _is_plain_in_folder(file: SourceFile) -> bool:
    is_columnar = file.decode_records or file.path.endswith((".parquet", ".arrow", ".feather"))
    return file.in_folder and not format_suffix(file.path) and not is_columnar


def _class_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the files of texts, if there is a folder for each class and a file for each text."""

    def folder(file: SourceFile) -> PurePosixPath:
        return PurePosixPath(file.name).parent

    plain = list(filter(_is_plain_in_folder, files))
    if 2 * len(plain) <= len(files):
        return []
    depth = Counter(len(folder(file).parts) for file in plain).most_common(1)[0][0]
    texts = [
        file for file in plain if len(folder(file).parts) == depth and folder(file).name not in _UNLABELLED_FOLDERS
    ]
    if len({folder(file).name for file in texts}) < 2 or _holds_labels(texts[0]):
        return []
    if others := sorted(set(files) - set(texts), key=lambda file: file.path):
        log.warning(f"There is a folder for each class, so these are not read: {listed(others)}.")
    return texts


def _holds_labels(file: SourceFile) -> bool:
    """Return True if a plain file is itself a list of examples."""

    def check(source: Source) -> list[bool]:
        if not source.text:
            return []
        lines = source.text.first_lines()
        is_table = len(lines) > 1 and all("\t" in line for line in lines)
        return [source.text.kind == "json" or is_table or _is_fasttext(source.text)]

    return any(Examples([file], FieldConfig(encoding="latin-1"), True, None, check))


def _whole_file(source: Source) -> Iterator[TextExample]:
    if not source.text and source.opened.format != "page":
        return
    source.inputs = {"pairs": False, "files": True}
    text, size = [], 0
    lines = source.lines(source.text) if source.text else ((place, page["text"]) for place, page in source.records())
    for place, line in lines:
        text.append(line)
        if (size := size + len(line) + 1) > MAX_RECORD_SIZE:
            raise source.reading.too_large(place.rpartition(", ")[2])
    label = PurePosixPath(source.file.name).parent.name if source.labelled else None
    yield TextExample(source.file.path, source.file.name, "\n".join(text).strip(), None, label)


def _checked(source: Source) -> Iterable[TextExample]:
    if not source.labelled:
        return _read(source)
    examples = list(_read(source))
    if empty := [example.place for example in examples if not example.text.strip()]:
        if len(empty) == len(examples):
            raise UserError(
                f"{source.file.path}: every text is empty. Name another column with {option('text_field', 'NAME')}."
            )
        source.reading.notice(f"{len(empty):,} text(s) are empty, the first at {empty[0].rpartition(', ')[2]}")
    cells: list[Any] = [(example.place, example.label) for example in examples]
    labels = read_labels(cells)
    if source.config.decimal:
        numerals = [n for n, label in enumerate(labels) if isinstance(label, str) and is_numeral(label)]
        for n, number in zip(numerals, read_numbers([cells[n] for n in numerals], source.config.decimal), strict=True):
            labels[n] = repr(number)
    return [example._replace(label=label) for example, label in zip(examples, labels, strict=True)]


def _read(source: Source) -> Iterator[TextExample]:
    config, labelled, text = source.config, source.labelled, source.text
    if text and text.kind == "other" and _is_fasttext(text):
        source.inputs = {"pairs": False}
        return _fasttext(source, text)
    if text and text.kind == "other" and not labelled and not config.pair_field:
        cells = text.sample.partition("\n")[0].split("\t")
        by_number = config.text_field or source.trained.get("pairs") or source.trained.get("width") == len(cells)
        if len(cells) == 1 or not (by_number or source.schema.is_header(cells)):
            if len(cells) > 1:
                source.reading.notice("each whole line is a text, tabs and all; text_field picks a column by number")
            return (TextExample(place, None, line, None, None) for place, line in source.lines(text))

    columns, records = source.table()
    first, pair = _text_columns(columns, config)
    flags = joined_fields(config.label_field or source.trained.get("label_field"), columns.names) if labelled else []
    label = _label_column(columns, config, [first, pair]) if labelled and not flags else None
    source.inputs = columns.as_inputs(text_field=first, pair_field=pair, label_field=label) | {"pairs": bool(pair)}
    if flags:
        source.inputs["label_field"] = ",".join(flags)
    _notice_unused_text(columns, config, [first, pair, label])
    index = columns.id

    def example(place: str, row: Row) -> TextExample:
        second = text_in(row, pair, labelled) if pair else None
        labels = _label(row, label) if label else _set_flags(row, flags) if flags else None
        return TextExample(place, id_in(row, index), text_in(row, first, labelled), second, labels)

    return source.convert(records, example)


def _is_fasttext(text: Text) -> bool:
    lines = text.first_lines()
    labelled = sum(bool(_FASTTEXT_LABEL.search(line.lstrip("\ufeff"))) for line in lines)
    return 2 * labelled > len(lines) and not Schema((), KNOWN_NAMES).is_header(lines[0].split("\t"))


def _fasttext(source: Source, text: Text) -> Iterator[TextExample]:
    """Yield an example for each line. Its `__label__` words, wherever they stand, are its labels and not its text."""
    for place, line in source.lines(text):
        labels, words = " ".join(_FASTTEXT_LABEL.findall(line)), _FASTTEXT_LABEL.sub("", line).strip()
        if labels or not source.labelled:
            yield TextExample(place, None, words, None, labels if source.labelled else None)
        elif line:
            source.reading.bad_record(place.rpartition(", ")[2], "no label", f"Give it one, as {FASTTEXT_PREFIX}NAME")


def _text_columns(columns: Columns, config: FieldConfig) -> tuple[str, str | None]:
    trained = columns.trained
    first, second = (columns.recalled(trained.get(setting)) for setting in ("text_field", "pair_field"))
    if config.pair_field or (second and (first or config.text_field)):
        pair = columns.named(config.pair_field, "pair_field") if config.pair_field else second
        firsts = " ".join(names.split()[0] for names in PAIRS)
        return columns.require("text", "text_field", [f"{firsts} {TEXT[1]}"], [pair]), pair
    if first and not trained.get("pairs") and not config.text_field:
        return first, None

    pairs = _named_pairs(columns, PAIRS)
    if not pairs and not trained.get("text_alone"):
        pairs = _named_pairs(columns, QUERIES_WITH_TEXTS)
    if config.text_field:
        if pairs:
            columns.reading.notice("text_field is set and pair_field is not, so each example is one text")
        return columns.named(config.text_field, "text_field"), None
    prose = [name for name in columns.prose() if name not in columns.called(*LABEL)]
    if pairs and trained.get("pairs") is False:
        raise columns.refusal("has two texts, and the model takes one", "text_field")
    if pairs:
        if len(pairs) > 1 or set(columns.called(TEXT[0])) - set(pairs[0]):
            raise columns.refusal("has several texts, and needs text_field and, for a pair, pair_field", "text_field")
        return pairs[0]
    if trained.get("pairs"):
        if len(prose) != 2:
            raise columns.refusal("has no two columns that are plainly a pair, which the model takes", "pair_field")
        columns.reading.notice(f"the model takes pairs, so `{prose[0]}` is the first text and `{prose[1]}` the second")
        return prose[0], prose[1]
    if text := columns.find("text_field", TEXT):
        return text, None
    if len(prose) != 1:
        raise columns.refusal("has no column that is plainly the text", "text_field")
    columns.reading.notice(f"`{prose[0]}` is the only column of text, so it is used")
    return prose[0], None


def _named_pairs(columns: Columns, usual: Sequence[str]) -> list[tuple[str, str]]:
    candidates = ([columns.called(name) for name in names.split()] for names in usual)
    return [(first, second) for firsts, seconds in candidates for first in firsts for second in seconds]


def _notice_unused_text(columns: Columns, config: FieldConfig, used: Sequence[str | None]) -> None:
    if config.text_field or columns.trained.get("text_field") or used[1]:
        return
    if unused := [name for name in prose_fields(columns.sample, columns.names) if name not in used]:
        columns.reading.notice(
            f"`{used[0]}` is read, and `{unused[0]}` is not; pair_field makes a pair of two columns, "
            f"and text_field={unused[0]},{used[0]} joins them"
        )


def _label_column(columns: Columns, config: FieldConfig, taken: list[str | None]) -> str:
    others = [name for name in columns.names if name not in taken]
    if not config.label_field and len(others) == 1 and not columns.has_header:
        columns.reading.notice(f"`{others[0]}` is the only other column, so it is the label")
        return others[0]
    return columns.require("label", "label_field", LABEL, taken)


def _label(row: Row, column: str) -> Label:
    value = row.get(column)
    if isinstance(value, list):
        return tuple(map(label_of, value))
    return label_of(None if (column, value) == ("gold_label", "-") else value)  # where SNLI's raters disagreed


def _set_flags(row: Row, columns: Sequence[str]) -> Label:
    """Return a row's labels, in a table that has a 0/1 column for each label."""
    bits = {name: bit_of(label_of(row.get(name))) for name in columns}
    if None in bits.values():
        raise BadRecordError("a label's column holds neither 0 nor 1")
    return tuple(name for name, bit in bits.items() if bit)
