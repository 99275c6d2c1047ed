"""Parquet and Arrow."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from jbert.data.readers.reading import MAX_DOCUMENT_CHARACTERS, MAX_RECORD_SIZE, Reading
from jbert.data.readers.records import RECORDS_TO_INSPECT, Record, choose_field, named_field, with_class_names
from jbert.errors import UserError, first_line


def columnar_records(
    stream: BinaryIO, head: bytes, reading: Reading, part: tuple[int, int] = (0, 1)
) -> Iterator[Record]:
    """Records that hold the text column alone."""
    field = None
    with _refusing_damage(reading):
        for first_row, batch in _batches(stream, head, reading, part, text_only=True):
            if field is None:
                field = named_field(batch.schema.names, reading)
            if field is None:
                field = choose_field(batch.slice(0, RECORDS_TO_INSPECT).to_pylist(), reading)
            for row, value in enumerate(_values(batch.column(field)), first_row):
                yield f"row {row}", {field: value}


def whole_records(stream: BinaryIO, head: bytes, reading: Reading, part: tuple[int, int] = (0, 1)) -> Iterator[Record]:
    """Records with every column, and with the class names that Hugging Face keeps beside the data."""
    with _refusing_damage(reading):
        for first_row, batch in _batches(stream, head, reading, part, text_only=False):
            for row, record in enumerate(batch_records(batch), first_row):
                yield f"row {row}", record


def batch_records(batch: pyarrow.RecordBatch) -> Iterator[dict[str, Any]]:
    described = json.loads((batch.schema.metadata or {}).get(b"huggingface", "{}"))
    features, columns = described.get("info", {}).get("features") or {}, []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pyarrow.types.is_temporal(column.type):
            column = column.cast(pyarrow.string())  # Python's times cannot hold nanoseconds
        columns.append(with_class_names(list(_values(column)), _class_names(features.get(name))))
    for values in zip(*columns, strict=True):
        yield dict(zip(batch.schema.names, values, strict=True))


def _class_names(feature: Any) -> list[str] | None:
    if isinstance(feature, list) and feature:
        return _class_names(feature[0])
    if isinstance(feature, dict):
        return feature.get("names") if feature.get("_type") == "ClassLabel" else _class_names(feature.get("feature"))
    return None


@contextlib.contextmanager
def _refusing_damage(reading: Reading) -> Iterator[None]:
    try:
        yield
    except pyarrow.ArrowException as error:
        raise UserError(f"{reading.path} is damaged or cut short ({first_line(error)}). Fetch it again.") from None


def _values(column: pyarrow.Array) -> Iterator[Any]:
    if pyarrow.types.is_string(column.type) or pyarrow.types.is_large_string(column.type):
        column = column.cast(pyarrow.large_binary())  # so that bad UTF-8 is reported with its row
    for start in range(0, len(column), RECORDS_TO_INSPECT):
        yield from column.slice(start, RECORDS_TO_INSPECT).to_pylist()


def _batches(
    stream: BinaryIO, head: bytes, reading: Reading, part: tuple[int, int], text_only: bool
) -> Iterator[tuple[int, pyarrow.RecordBatch]]:
    """Each with the number of its first row. Only Parquet with a named text column is split, by its row groups."""
    (number, count), first_row = part, 1
    batches: Iterable[pyarrow.RecordBatch] = ()
    if head.startswith(b"PAR1"):
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        field, groups = named_field(file.schema_arrow.names, reading) if text_only else None, file.num_row_groups
        own = (
            range(groups * number // count, groups * (number + 1) // count) if field else range(0 if number else groups)
        )
        first_row += sum(file.metadata.row_group(index).num_rows for index in range(own.start))
        batches = _parquet_batches(file, own, field, first_row, reading)
    elif not number:
        batches = _arrow_batches(stream, head)
    for batch in filter(len, batches):
        yield first_row, batch
        first_row += len(batch)


def _arrow_batches(stream: BinaryIO, head: bytes) -> Iterable[pyarrow.RecordBatch]:
    if not head.startswith(b"ARROW1"):
        return pyarrow.ipc.open_stream(stream)
    file = pyarrow.ipc.open_file(stream)
    return map(file.get_batch, range(file.num_record_batches))


def _parquet_batches(
    file: pyarrow.parquet.ParquetFile, groups: range, field: str | None, first_row: int, reading: Reading
) -> Iterator[pyarrow.RecordBatch]:
    for index in groups:
        group = file.metadata.row_group(index)
        columns = map(group.column, range(group.num_columns))
        wanted = [column for column in columns if field in (None, column.path_in_schema.partition(".")[0])]
        row_size = sum(column.total_uncompressed_size for column in wanted) // max(group.num_rows, 1)
        if row_size > MAX_RECORD_SIZE:
            raise reading.too_large(f"from row {first_row}")
        batch_size = min(max(MAX_DOCUMENT_CHARACTERS // max(row_size, 1), 1), 1024)
        yield from file.iter_batches(batch_size, [index], None if field is None else [field], use_threads=False)
        first_row += group.num_rows
