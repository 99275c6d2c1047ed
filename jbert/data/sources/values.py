"""The values in the records of data sets, as plain Python values."""

from collections.abc import Mapping, Sequence
from typing import Any

MAX_RECORD_SIZE = 64_000_000  # characters, or bytes in a binary format; the longest novels have under 10 million


class ClassId(int):
    """An integer label from a file that names its classes. One out of range, such as -1, has no name."""

    name: str | None


def with_class_names(value: Any, names: Sequence[str] | None) -> Any:
    if names and isinstance(value, list):
        return [with_class_names(entry, names) for entry in value]
    if names and isinstance(value, int):
        value = ClassId(value)
        value.name = names[value] if 0 <= value < len(names) else None
    return value


def plain_value(value: Any) -> Any:
    """Convert arrays, tuples and mappings to the lists and dicts that JSON would give."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): plain_value(member) for name, member in value.items()}
    return list(map(plain_value, value)) if isinstance(value, list | tuple) else value
