"""Find the rows of a spreadsheet that are not data: units under the header, and totals at the end."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from jbert.data.checks.labels import is_numeral
from jbert.data.readers.fields import first_records
from jbert.data.readers.reading import Reading, Record

_SUMMARY = re.compile(r"(grand |overall )?(totals?|sum|summe|gesamt|mean|average|avg|overall)\W*", re.IGNORECASE)
_UNIT = re.compile(r"\([^()'\"]*\)|\[[^\[\]'\"]*\]|-*|text|string|str", re.IGNORECASE)


def data_rows(records: Iterator[Record], reading: Reading, leave_out: bool) -> Iterator[Record]:
    """Yield the records, with a notice for a row of units or totals, which `leave_out` drops."""
    outcome = "so it is left out" if leave_out else "and is read like any other"
    top = first_records(records)
    if len(top) > 2 and _is_units(top[0][1], [row for _, row in top[1:]]):
        reading.notice(f"{top[0][0]} looks like a row of units, {outcome}")
        top = top[1:] if leave_out else top
    sums: defaultdict[str, float] = defaultdict(float)
    last, count = None, 0
    for record in itertools.chain(top, records):
        if last:
            yield last
            count += 1
            for name, cell in last[1].items():
                sums[name] += _number(cell) or 0
        last = record
    if not last:
        return
    if count > 1 and _is_totals(last[1], sums, count):
        reading.notice(f"{last[0]} looks like a row of totals, {outcome}")
        if leave_out:
            return
    yield last


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".")) if len(cell) < 30 else None
    except ValueError:
        return None


def _is_units(first: Mapping[str, str], rows: Sequence[Mapping[str, str]]) -> bool:
    """Return True if the first row has no number where the other rows have, and nothing but remarks elsewhere."""
    numeric = {name for name in first if sum(is_numeral(row.get(name, "")) for row in rows) > 0.9 * len(rows)}
    cells = {name: cell.strip() for name, cell in first.items()}
    if not all(_UNIT.fullmatch(cell) for name, cell in cells.items() if name not in numeric):
        return False
    if any(is_numeral(cells[name]) for name in numeric):
        return False
    are_unlike_the_rest = not any(_UNIT.fullmatch(cell) for cell in rows[0].values() if cell.strip("- "))
    return any(cells[name] for name in numeric) or (all(cells.values()) and are_unlike_the_rest)


def _is_totals(row: Mapping[str, str], sums: Mapping[str, float], count: int) -> bool:
    """Return True if the row has no text but a word such as "Total", and either gaps or a column's sum or mean."""
    cells = [cell.strip() for cell in row.values()]
    words = [cell for cell in cells if cell and not is_numeral(cell)]
    if not all(map(_SUMMARY.fullmatch, words)):
        return False
    numbers = {name: value for name, cell in row.items() if (value := _number(cell))}
    is_sum = any(math.isclose(value, sums[name], rel_tol=1e-3) for name, value in numbers.items())
    is_mean = any(math.isclose(value, sums[name] / count, rel_tol=0.02) for name, value in numbers.items())
    return (is_sum or is_mean or "" in cells) if words else (is_sum and "" in cells and count > 5)
