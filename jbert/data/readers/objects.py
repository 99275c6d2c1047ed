"""Wrap a list, a pandas frame, an Arrow table or a Hugging Face data set as a file of records."""

import hashlib
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pyarrow

from jbert.data.readers.columnar import batch_records
from jbert.data.sources.file import SourceFile
from jbert.data.sources.values import plain_value
from jbert.errors import UserError

Records = Callable[[], Iterator[dict[str, Any]]]

_ROWS_AT_ONCE = 1000
_FORMS = "a list of texts or dicts, a pandas frame, an Arrow table or a Hugging Face data set"


def as_file(rows: Any, name: str, argument: str) -> SourceFile:
    records, digest, size = _records_of(rows, argument), hashlib.sha256(), 0
    for record in records():
        content = ascii([(key, value, getattr(value, "name", None)) for key, value in record.items()]).encode()
        digest.update(content)
        size += len(content)
    if not size:
        raise UserError(f"`{argument}` has no rows. Pass {_FORMS} that has some.")
    return SourceFile(name, size, "", digest.hexdigest(), lambda _: records(), io.BytesIO)


def _records_of(rows: Any, argument: str) -> Records:
    if _is(rows, "datasets", "Dataset"):
        # Reading it as Arrow keeps the order that shuffling and filtering left. The metadata has the class names.
        metadata = rows.features.arrow_schema.metadata
        return lambda: _from_tables(
            table.replace_schema_metadata(metadata) for table in rows.with_format("arrow").iter(_ROWS_AT_ONCE)
        )
    if _is(rows, "datasets", "IterableDataset"):
        raise UserError(f"`{argument}` is a stream, which may never end. Pass a part, as in `list(rows.take(10_000))`.")
    if _is(rows, "pandas", "DataFrame"):
        if not rows.columns.is_unique:
            raise UserError(f"`{argument}` has two columns `{rows.columns[rows.columns.duplicated()][0]}`. Rename one.")
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    elif isinstance(rows, pyarrow.Array | pyarrow.ChunkedArray):
        rows = rows.to_pylist()
    elif hasattr(rows, "__arrow_c_stream__") and hasattr(rows, "columns"):
        table = pyarrow.table(rows)
        return lambda: _from_tables([table])
    if isinstance(rows, Mapping):
        raise UserError(
            f"`{argument}` is a dict of {', '.join(map(str, list(rows)[:5]))}. Pass one of those if they are splits, "
            f"or `pyarrow.table({argument})` if they are columns."
        )
    if isinstance(rows, set | frozenset) or not isinstance(rows, Iterable):  # a set's order changes between processes
        raise UserError(f"`{argument}` is a {type(rows).__name__}. Pass {_FORMS}.")
    listed = list(rows)
    if listed and all(isinstance(row, str | os.PathLike) and os.path.exists(row) for row in listed):
        raise UserError(f"`{argument}` lists files, whose names would be read as texts. Set data.{argument} instead.")
    records = [_record(row, f"Row {number} of `{argument}`") for number, row in enumerate(listed)]
    return lambda: iter(records)


def _is(value: Any, module: str, kind: str) -> bool:
    """Check a value's class without importing its library: whoever has such a value has imported it already."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def _from_tables(tables: Iterable[pyarrow.Table]) -> Iterator[dict[str, Any]]:
    for table in tables:
        for batch in table.to_batches(_ROWS_AT_ONCE):
            yield from batch_records(batch)


def _record(row: Any, place: str) -> dict[str, Any]:
    if isinstance(row, str):
        return {"text": str(row)}
    if not isinstance(row, Mapping):
        raise UserError(
            f'{place} is {repr(row)[:60]}. Make each row a text, or a dict such as {{"text": …, "label": …}}.'
        )
    return dict(plain_value(row))
