"""A context with several continuations or answers, one of which is right."""

import re
import string
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jbert.config import FieldConfig
from jbert.data.labelled.columns import CHOICES, CONTEXT, QUESTION, RIGHT_CHOICE, Columns, key
from jbert.data.labelled.source import Source, read_each
from jbert.data.labelled.values import BadRecordError, Row, id_in, label_of, list_of, text_in, written
from jbert.data.sources.file import SourceFile

_NUMBERED = re.compile(r"(ending|choice|option|answer|sol|)(\d+|[a-h])")


class ChoiceExample(NamedTuple):
    """A context, its choices, and the number of the right one."""

    place: str
    id: str | None
    context: str
    choices: tuple[str, ...]
    label: int | None


def read_choices(files: Sequence[SourceFile], config: FieldConfig, labelled: bool) -> Iterator[ChoiceExample]:
    return read_each(files, config, labelled, _read)


def _read(source: Source) -> Iterator[ChoiceExample]:
    columns, records = source.with_columns(source.records())
    if not columns:
        return iter(())
    labelled, index = source.labelled, columns.id
    options = _choice_columns(columns, source.config)
    context = columns.find("text_field", CONTEXT, options)
    context = context or columns.find("question_field", QUESTION) or columns.require("context", "text_field", ())
    opening = columns.find("question_field", ("sent2", *QUESTION), [context])
    label = columns.require("label", "label_field", RIGHT_CHOICE, options) if labelled else None

    def example(place: str, row: Row) -> ChoiceExample:
        endings = _endings(row, options)
        start = text_in(row, opening, labelled) if opening and opening != context else ""
        choices = tuple(f"{start} {ending}" if start else ending for ending in endings)
        right = _right_choice(row.get(label), endings) if label else None
        return ChoiceExample(place, id_in(row, index), text_in(row, context, labelled), choices, right)

    return source.convert(records, example)


def _choice_columns(columns: Columns, config: FieldConfig) -> list[str]:
    if config.choice_fields:
        return [columns.named(name, "choice_fields") for name in config.choice_fields]
    series: dict[str, list[tuple[str, str]]] = {}
    for name in columns.names:
        if match := _NUMBERED.fullmatch(key(name)):
            series.setdefault(match[1], []).append((match[2].zfill(3), name))
    found = [[name for _, name in sorted(names)] for names in series.values() if len(names) > 1]
    found += [[name] for name in columns.called(*CHOICES)]
    if len(found) != 1:
        raise columns.refusal(f"has {'several sets of' if found else 'no'} columns for the choices", "choice_fields")
    return found[0]


def _endings(row: Row, options: list[str]) -> list[str]:
    values = [row.get(name) for name in options]
    if len(options) == 1:
        values = list_of(values[0].get("text") if isinstance(values[0], dict) else values[0]) or []
    endings = [written(value) or "" for value in values]
    while len(endings) > 2 and not endings[-1].strip():
        endings.pop()  # a question with fewer choices than the table has room for
    if len(endings) < 2:
        raise BadRecordError("fewer than two choices")
    return endings


def _right_choice(value: Any, endings: list[str]) -> int:
    label = label_of(None if value in (-1, "-1") else int(value) if isinstance(value, int) else value)
    stripped, letters = [ending.strip() for ending in endings], list(string.ascii_uppercase[: len(endings)])
    if re.fullmatch(r"\d{1,9}(\.0)?", label) and float(label) < len(endings):
        return int(float(label))
    if label.upper() in letters:
        return letters.index(label.upper())
    if stripped.count(label) == 1:
        return stripped.index(label)
    fix = f"In place of `{label[:40]}` give a number from 0 to {len(endings) - 1}, a letter or the choice's text"
    raise BadRecordError("the label names no choice", fix)
