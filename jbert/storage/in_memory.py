"""The objects that a caller passes to `jbert.fit` or `jbert.load`, under the names that stand for them in a config."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

from jbert.errors import UserError

PREFIX = "memory:"

_objects: contextvars.ContextVar[Mapping[str, Any]] = contextvars.ContextVar("objects")


@contextlib.contextmanager
def holding(objects: Mapping[str, Any]) -> Iterator[None]:
    token = _objects.set(objects)
    try:
        yield
    finally:
        _objects.reset(token)


def find(name: str) -> Any:
    """Return the object of this name, or None if the caller passed none."""
    return _objects.get({}).get(name)


def require(name: str, argument: str) -> Any:
    if (value := find(name)) is None:
        raise UserError(
            f"{name} stands for an object that was passed in Python. Call `jbert.fit` with the same `{argument}` again."
        )
    return value
