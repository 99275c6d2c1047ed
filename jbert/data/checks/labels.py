"""Decide whether a column of labels holds classes, sets of labels or numbers, and read the numbers."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Self

from jbert.config.values import Decimal, Output
from jbert.data.readers.reading import option
from jbert.errors import UserError

Cell = tuple[str, str]  # a place, and what stands there

MISSING = {"na", "n/a", "#n/a", "#na", "nan", "null", "none", "<na>", "#value!", "#ref!", "#div/0!", "#name?", "\\n"}

_EXPONENT = r"(e[-+]?\d{1,2})?"
_NOTATIONS: dict[Decimal, re.Pattern[str]] = {
    "point": re.compile(rf"[-+]?((\d+|[1-9]\d{{0,2}}(,\d{{3}})+)(\.\d*)?|\.\d+){_EXPONENT}"),
    "comma": re.compile(rf"[-+]?((\d+|[1-9]\d{{0,2}}(\.\d{{3}})+)(,\d+)?|,\d+){_EXPONENT}"),
}

Label = str | tuple[str, ...]

FASTTEXT_PREFIX = "__label__"

_BITS = {"0": False, "1": True, "0.0": False, "1.0": True, "false": False, "true": True}
_MOST_NUMBERED_CLASSES = 20  # more distinct whole numbers than this could as well be a quantity
_FEWEST_IDS = 20
_REGION = re.compile("[A-Z]{2}|EMEA|APAC|APJ|LATAM|MEA|MENA|ANZ|ASIA|EUR|ROW")


def is_numeral(text: str) -> bool:
    """Return True if the text is a number, with a decimal point or a decimal comma."""
    return any(pattern.fullmatch(_tidy(text)) for pattern in _NOTATIONS.values())


def read_numbers(cells: Sequence[Cell], decimal: Decimal | None, what: str = "label") -> list[float]:
    """Parse the cells in one notation. A column without any comma has decimal points, as programs write them."""
    for place, text in cells:
        if not is_numeral(text):
            raise UserError(
                f"{place}: the {what} `{text[:40]}` is not a number. Write one as in 3.5, or remove the row."
            )
    if not decimal and not any("," in text for _, text in cells):
        decimal = "point"
    misfits = {
        name: [cell for cell in cells if not pattern.fullmatch(_tidy(cell[1]))]
        for name, pattern in _NOTATIONS.items()
        if decimal in (None, name)
    }
    fitting = [name for name, wrong in misfits.items() if not wrong]
    if len(fitting) > 1:
        place, text = next(cell for cell in cells if "," in cell[1])
        raise UserError(
            f"{place}: `{text}` could be {_value(text, 'point'):g} or {_value(text, 'comma'):g}. "
            f"For the first pass {option('decimal', 'point')}, and for the second `comma` in its place."
        )
    if not fitting:
        name = min(misfits, key=lambda name: len(misfits[name]))
        place, text = misfits[name][0]
        raise UserError(f"{place}: `{text}` is not a plain number with a decimal {name}, as the others are. Mend it.")
    return [_value(text, fitting[0]) for _, text in cells]


def _value(text: str, decimal: Decimal) -> float:
    text = _tidy(text)
    return float(text.replace(",", "") if decimal == "point" else text.replace(".", "").replace(",", "."))


def _tidy(text: str) -> str:
    return text.strip().lower().replace("−", "-")


class Vector(tuple[str, ...]):
    """The positions of a 0/1 vector's ones, which stand for the labels of those numbers."""

    width: int

    @classmethod
    def of(cls, bits: Sequence[bool]) -> Self:
        vector = cls(str(position) for position, bit in enumerate(bits) if bit)
        vector.width = len(bits)
        return vector


def bit_of(text: str) -> bool | None:
    return _BITS.get(text.strip().lower())


def split_labels(text: str) -> list[str]:
    return re.findall(r"[^,;|\s][^,;|]*(?<!\s)", text)


def kind_of_output(labels: Sequence[Label], are_named: bool) -> Output:
    """Return the kind of head that the labels need. `are_named` says whether the config lists them."""
    if any(isinstance(label, tuple) for label in labels):
        return "labels"
    texts = [str(label) for label in labels]
    distinct = set(texts)
    numerals = set() if are_named else set(filter(is_numeral, distinct))
    fractions = {text for text in numerals if not re.fullmatch(r"[^.,]+([.,]0*)?", text)}
    is_numeric = 2 * sum(text in numerals for text in texts) > len(texts)
    combination = _combination(distinct)
    # Nobody lists labels as `2,1` or `3,3`, so there the comma is a decimal one.
    is_decimal = is_numeric and any(_is_unordered(text) for text in numerals)
    if combination and not is_decimal:
        other = "number" if is_numeric else "class"
        raise UserError(
            f"`{combination[:60]}` could be several labels or one {other}. "
            f"Pass --config.finetune.output=labels or --config.finetune.output={other}."
        )
    if not is_numeric:
        return "class"
    if fractions:
        return "number"
    if len(numerals) > _MOST_NUMBERED_CLASSES:
        raise UserError(
            f"The labels are {len(numerals):,} different whole numbers, which could be classes or a quantity. "
            "Pass --config.finetune.output=class or --config.finetune.output=number."
        )
    return "class"


def _combination(labels: set[str]) -> str | None:
    """Return a label that is made of parts which also stand in other labels."""
    parts = {label: set(split_labels(label)) for label in labels}
    counts = Counter(part for split in parts.values() for part in split)
    combined = (label for label, split in parts.items() if len(split) > 1 and all(counts[part] > 1 for part in split))
    return min(combined, default=None)


def _is_unordered(text: str) -> bool:
    match = re.fullmatch(r"(\d+),(\d+)", text)
    return bool(match and (int(match[1]) >= int(match[2]) or match[2].startswith("0")))


def missing_among(labels: Collection[str], named: Sequence[str]) -> set[str]:
    """Return the labels that stand for a missing one, apart from those that are `named` as classes."""
    missing = {label for label in labels if label.lower() in MISSING}
    if not named and missing == {"NA"} and all(map(_REGION.fullmatch, labels)):
        return set()
    classes = set(map(str.lower, named)) if named else {"none"}  # as beside `mild` and `severe`
    return {label for label in missing if label.lower() not in classes}


def check_classes(sets: Sequence[Sequence[str]], are_named: bool) -> None:
    """Refuse training labels that look like a wrong column. `sets` holds each example's labels."""
    if len(sets) > 1 and len(set(map(frozenset, sets))) == 1 and len(sets[0]) > 1:
        raise UserError(f"Every training example has the same labels: {', '.join(sets[0])}. Name another label_field.")
    counts = Counter(label for labels in sets for label in labels)
    if not are_named and len(counts) == len(sets) == counts.total() >= _FEWEST_IDS:
        raise UserError(
            "Every example has a label of its own, as if the column held ids. Name another with "
            f"{option('label_field', 'NAME')}. If these are the classes, list them in --config.finetune.labels."
        )
