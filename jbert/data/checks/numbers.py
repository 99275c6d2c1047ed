"""Read a column of numbers, with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence

from jbert.config.values import Decimal
from jbert.data.readers.reading import option
from jbert.errors import UserError

Cell = tuple[str, str]  # a place, and what stands there

MISSING = {"na", "n/a", "#n/a", "#na", "nan", "null", "none", "<na>", "#value!", "#ref!", "#div/0!", "#name?", "\\n"}

_EXPONENT = r"(e[-+]?\d{1,2})?"
_NOTATIONS: dict[Decimal, re.Pattern[str]] = {
    "point": re.compile(rf"[-+]?((\d+|[1-9]\d{{0,2}}(,\d{{3}})+)(\.\d*)?|\.\d+){_EXPONENT}"),
    "comma": re.compile(rf"[-+]?((\d+|[1-9]\d{{0,2}}(\.\d{{3}})+)(,\d+)?|,\d+){_EXPONENT}"),
}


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
