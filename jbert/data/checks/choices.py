"""Decide how a column gives the right answers: as numbers from 0 or from 1, letters, or the choices' own texts."""

import re
import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jbert.data.readers.reading import Reading, option
from jbert.errors import UserError

_NEARLY_ALL = 0.9  # of the rows; a reading that fits so many makes the rest bad records


class GivenAnswer(NamedTuple):
    """A row's label, and what it may refer to."""

    place: str
    label: str
    choices: Sequence[str]
    names: Sequence[str]  # the choices' own labels, or else their columns' names
    class_id: int | None  # in a file that stores a class's number beside its name


def _numbered_from(first: int) -> Callable[[GivenAnswer], int | None]:
    def index(answer: GivenAnswer) -> int | None:
        number = int(float(answer.label)) - first if re.fullmatch(r"\d{1,9}(\.0*)?([eE]\+0+)?", answer.label) else -1
        return number if 0 <= number < len(answer.choices) else None

    return index


def _only(label: str, among: Sequence[str]) -> int | None:
    return among.index(label) if label in among else None


_READINGS: dict[str, Callable[[GivenAnswer], int | None]] = {
    "from_0": _numbered_from(0),
    "from_1": _numbered_from(1),
    "letter": lambda answer: _only(
        answer.label.strip("().").upper(), list(string.ascii_uppercase[: len(answer.choices)])
    ),
    "text": lambda answer: _only(answer.label, [choice.strip() for choice in answer.choices]),
}
_DESCRIPTIONS = {
    "from_0": "numbers from 0",
    "from_1": "numbers from 1",
    "letter": "letters",
    "text": "the choices' own texts",
}


def right_choices(
    answers: Sequence[GivenAnswer], reading: Reading, chosen: str | None, likely: str | None, are_named: bool
) -> tuple[str | None, list[int | None]]:
    """Return the notation, and each right choice's index, or None for a bad record. `likely` breaks a tie."""
    by_name = [_only(answer.label, answer.names[: len(answer.choices)]) for answer in answers]
    if are_named and not chosen and None not in by_name:
        return None, by_name
    readings = {name: list(map(index, answers)) for name, index in _READINGS.items() if chosen in (None, name)}
    fewest = min(indices.count(None) for indices in readings.values())
    best = [name for name, indices in readings.items() if indices.count(None) == fewest]
    if fewest and not chosen:
        for indices in (by_name, [answer.class_id for answer in answers]):
            if None not in indices:
                return None, indices
    name = likely if likely in best else best[0]
    is_tie = likely not in best and any(readings[other] != readings[name] for other in best)
    if is_tie and not fewest:
        raise UserError(
            f"{reading.path}: the right answers could be {' or '.join(_DESCRIPTIONS[name] for name in best)}. "
            f"Pass {option('choice_labels', best[0])}, or {' or '.join(best[1:])} in its place."
        )
    wrong = [answer for answer, index in zip(answers, readings[name], strict=True) if index is None]
    if wrong and (is_tie or len(wrong) > max((1 - _NEARLY_ALL) * len(answers), 1) or len(wrong) == len(answers)):
        raise UserError(
            f"{reading.path}, {wrong[0].place}: the label names no choice. Read as {_DESCRIPTIONS[name]}, "
            f"{len(wrong):,} of the {len(answers):,} labels do not, such as `{wrong[0].label[:40]}`. Give all of them "
            "in one way: as numbers from 0 or from 1, as letters, or as the choices' own texts."
        )
    for answer in wrong:
        fix = f"The other labels are {_DESCRIPTIONS[name]}, so give one of those in place of `{answer.label[:40]}`"
        reading.bad_record(answer.place, "the label names no choice", fix)
    if name != "from_0":
        reading.notice(f"the right answers are read as {_DESCRIPTIONS[name]}")
    return name, readings[name]
