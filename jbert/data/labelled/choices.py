"""Read multiple-choice examples: a context with several continuations or answers, one of which is right."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jbert.config import FieldConfig
from jbert.data.checks.choices import GivenAnswer, right_choices
from jbert.data.labelled.columns import CHOICES, CONTEXT, QUESTION, RIGHT_CHOICE, Columns, Inputs
from jbert.data.labelled.source import Examples, Source
from jbert.data.labelled.values import BadRecordError, Row, id_in, label_of, list_of, structure_of, text_in, written
from jbert.data.readers.fields import key
from jbert.data.sources.file import SourceFile
from jbert.data.sources.values import ClassId

_NUMBERED = re.compile(r"(ending|choice|option|answer|sol|)(\d+|[a-h])")


class ChoiceExample(NamedTuple):
    """A context, its choices, and the number of the right one."""

    place: str
    id: str | None
    context: str
    choices: tuple[str, ...]
    label: int | None


def read_choices(
    files: Sequence[SourceFile], config: FieldConfig, labelled: bool, trained: Inputs | None = None
) -> Examples[ChoiceExample]:
    return Examples(files, config, labelled, trained, _read)


def _read(source: Source) -> Iterable[ChoiceExample]:
    columns, records = source.table()
    labelled, index = source.labelled, columns.id
    options = _choice_columns(columns, source.config)
    context = columns.find("text_field", CONTEXT, options)
    context = context or columns.find("question_field", QUESTION) or columns.require("context", "text_field", ())
    opening = columns.find("question_field", ("sent2", *QUESTION), [context])
    opening = None if opening == context else opening
    label = columns.require("label", "label_field", RIGHT_CHOICE, options) if labelled else None
    source.inputs = columns.as_inputs(
        text_field=context, question_field=opening, choice_fields=options, label_field=label
    )

    def example(place: str, row: Row) -> tuple[ChoiceExample, GivenAnswer | None]:
        endings, names = _endings(row, options)
        start = text_in(row, opening, labelled) if opening else ""
        choices = tuple(f"{start} {ending}" if start else ending for ending in endings)
        place_in_file = place.removeprefix(f"{source.reading.path}, ")
        answer = _answer(place_in_file, row.get(label), endings, names) if label else None
        return ChoiceExample(place, id_in(row, index), text_in(row, context, labelled), choices, None), answer

    if not labelled:
        return (unlabelled for unlabelled, _ in source.convert(records, example))
    rows = list(source.convert(records, example))
    indices = _indices(source, [answer for _, answer in rows if answer], options)
    return [row[0]._replace(label=right) for row, right in zip(rows, indices, strict=True) if right is not None]


def _indices(source: Source, answers: list[GivenAnswer], options: list[str]) -> list[int | None]:
    if not answers:
        return []
    # Columns that count from 0, such as SWAG's, say how the labels count. Those from 1 do not: see COPA.
    likely = "from_0" if re.fullmatch(r"\D+0", options[0]) else source.trained.get("choice_labels")
    are_named = len(options) == 1 and bool(answers[0].names)
    notation, indices = right_choices(answers, source.reading, source.config.choice_labels, likely, are_named)
    if notation:
        source.inputs["choice_labels"] = notation
    return indices


def _choice_columns(columns: Columns, config: FieldConfig) -> list[str]:
    if config.choice_fields:
        return [columns.named(name, "choice_fields") for name in config.choice_fields]
    recalled = [columns.recalled(name) for name in columns.trained.get("choice_fields", ())]
    if recalled and all(recalled) and not (len(recalled) > 1 and _NUMBERED.fullmatch(key(str(recalled[0])))):
        return list(map(str, recalled))
    series: dict[str, list[tuple[str, str]]] = {}
    for name in columns.names:
        if match := _NUMBERED.fullmatch(key(name)):
            series.setdefault(match[1], []).append((match[2].zfill(3), name))
    sets = [[name for _, name in sorted(names)] for names in series.values() if len(names) > 1]
    sets += [[name] for name in columns.called(*CHOICES)]
    sets = [names for names in sets if recalled and recalled[0] in names] or sets  # it may be longer than in training
    if len(sets) != 1:
        raise columns.refusal(f"has {'several sets of' if sets else 'no'} columns for the choices", "choice_fields")
    return sets[0]


def _endings(row: Row, options: list[str]) -> tuple[list[str], list[str]]:
    """Return the choices, and their names: the labels that they carry, or else their columns' names."""
    values, names = [row.get(name) for name in options], options
    if len(options) == 1:
        values, names = _listed_choices(structure_of(values[0]))
    endings = [written(value) or "" for value in values]
    while len(endings) > 2 and not endings[-1].strip():
        endings.pop()  # a question with fewer choices than the table has room for
    if len(endings) < 2:
        raise BadRecordError("fewer than two choices")
    return endings, names


def _listed_choices(value: Any) -> tuple[list[Any], list[str]]:
    if isinstance(value, dict) and "text" in value:
        texts, labels = list_of(value["text"]) or [], list_of(value.get("label")) or []
    elif isinstance(value, dict):
        texts, labels = list(value.values()), list(value)
    elif isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        texts, labels = [entry.get("text") for entry in value], [entry.get("label") for entry in value]
    else:
        texts, labels = list_of(value) or [], []
    return texts, [written(label) or "" for label in labels]


def _answer(place: str, value: Any, endings: list[str], names: list[str]) -> GivenAnswer:
    label = label_of(None if value in (-1, "-1") else int(value) if isinstance(value, bool) else value)
    class_id = int(value) if isinstance(value, ClassId) and value < len(endings) else None
    return GivenAnswer(place, label, endings, names, class_id)
