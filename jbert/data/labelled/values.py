"""Read a record's values as texts and lists, whatever type their format gave them."""

import ast
import contextlib
import json
import math
import re
import warnings
from typing import Any

from jbert.data.readers.reading import is_damaged, option
from jbert.data.sources.values import ClassId

Row = dict[str, Any]

_ITEM = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|-?\d++(?:\.\d*+)?+(?:e[-+]\d++)?+|True|False""")
_STRUCTURE = re.compile(r"""\[.*\]|\{\s*['"].*\}|\(['"].*\)|array\(.*\)""", re.DOTALL)
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_ITEM.pattern})[\s,]*)*\]")


class BadRecordError(Exception):
    """A record that cannot be an example. The reason is the same for all of its kind, as skips are counted by it."""

    def __init__(self, reason: str, fix: str = "Mend it") -> None:
        self.reason, self.fix = reason, fix


def written(value: Any) -> str | None:
    """Return one value as text, or None for a null."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, ClassId):
        return value.name
    if isinstance(value, list | dict):
        raise BadRecordError("a list or an object is where one value should be", "Name another column or mend it")
    if isinstance(value, bool):
        return str(value).lower()
    text = value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)
    if is_damaged(text):
        raise BadRecordError("not valid Unicode", f"Mend it or name its encoding with {option('encoding', 'NAME')}")
    return text


def text_in(row: Row, column: str, labelled: bool) -> str:
    """Return a column's text. In unlabelled input, where every row needs an output, a null is an empty text."""
    text = written(row.get(column))
    if column not in row or (text is None and labelled):
        raise BadRecordError(f"`{column}` is missing")
    return text or ""


def label_of(value: Any) -> str:
    if not (label := (written(value) or "").strip()):
        raise BadRecordError("no label", "Give it one")
    return label


def list_of(value: Any) -> list[Any] | None:
    """Return the value if it is a list, or the list that was printed into a table's cell, or else None."""
    parsed = structure_of(value)
    return parsed if isinstance(parsed, list) else None


def texts_of(value: Any) -> list[str]:
    """Return one text or several as a list, without the blank ones. A cell such as `[1]` is text."""
    items = list_of(value)
    if items is None or (isinstance(value, str) and not (items and all(isinstance(item, str) for item in items))):
        items = [value]
    return [text for item in items if (text := (written(item) or "").strip())]


def structure_of(value: Any) -> Any:
    """Parse a list or object that JSON, Python or NumPy printed into a cell. Any other value stays as it is."""
    if not isinstance(value, str) or not _STRUCTURE.fullmatch(text := value.strip()):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of a backslash that escapes nothing
            if _PRINTED_LIST.fullmatch(text):  # NumPy puts no commas between the items
                return [ast.literal_eval(item) for item in _ITEM.findall(text)]
            parsed = _literal(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return value
    return parsed if isinstance(parsed, list | dict) else value


def _literal(node: ast.expr | None) -> Any:
    """Evaluate a literal, including NumPy's `array([1], dtype=int32)` and `np.int64(1)`. Nothing is run."""
    match node:
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return list(map(_literal, items))
        case ast.Dict(keys, values):
            return dict(zip(map(_literal, keys), map(_literal, values), strict=True))
        case ast.Call(ast.Name("array") | ast.Attribute(ast.Name("np")), [argument]):
            return _literal(argument)
    return ast.literal_eval(node or "")


def id_in(row: Row, column: str | None) -> str | None:
    return written(row.get(column)) if column else None
