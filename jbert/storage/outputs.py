"""Result files of any size, which are written as the results come and appear only once they are whole."""

import csv
import io
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jbert.errors import UserError
from jbert.storage.files import new_output, to_path

log = logging.getLogger(__name__)

_FORMULA_OPENINGS = ("=", "+", "-", "@", "\t", "\r")


def output_file(name: str, suffixes: Sequence[str]) -> Path:
    path = to_path(name)
    if path.suffix not in suffixes:
        raise UserError(f"The name {name} does not say what to write. End it with one of: {', '.join(suffixes)}.")
    if path.exists():
        raise UserError(f"{name} already exists. Pass another --output, or remove it.")
    return path


def write_vectors(path: Path, blocks: Iterable[np.ndarray], width: int) -> int:
    """Write one .npy array, and return its number of rows. NumPy's header has room for any, so that is set last."""
    with new_output(path) as file:

        def write_header(rows: int) -> None:
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})

        write_header(0)
        count = sum(file.write(block.astype("<f4").tobytes()) for block in blocks) // (4 * width)
        write_header(count)
    return count


def write_vector_table(
    path: Path, blocks: Iterable[tuple[Sequence[str | None], Sequence[str], np.ndarray]], width: int
) -> int:
    """Write a Parquet table, and return its number of rows. A row without an id gets its number, from 0."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema, count = pa.schema({"id": pa.string(), "text": pa.string(), "embedding": pa.list_(pa.float32(), width)}), 0
    with new_output(path) as file, pq.ParquetWriter(file, schema) as writer:
        for ids, texts, vectors in blocks:
            ids = [name or str(number) for number, name in enumerate(ids, count)]
            writer.write_table(
                pa.table([ids, texts, pa.FixedSizeListArray.from_arrays(vectors.ravel(), width)], schema=schema)
            )
            count += len(ids)
    return count


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> int:
    count, is_table, is_array = 0, path.suffix in (".csv", ".tsv"), path.suffix == ".json"
    with new_output(path) as raw:
        # Spreadsheets take a file for UTF-8 only if it has a byte order mark.
        file = io.TextIOWrapper(raw, "utf-8-sig" if path.suffix == ".csv" else "utf-8", newline="")
        rows = csv.writer(file, "excel-tab" if path.suffix == ".tsv" else "excel")
        if is_array:
            file.write("[")
        for count, record in enumerate(records, 1):
            if is_table:
                if count == 1:
                    rows.writerow(record)
                rows.writerow(map(_cell, record.values()))
            else:
                file.write("," * (is_array and count > 1) + json.dumps(record, ensure_ascii=False) + "\n")
        if is_array:
            file.write("]\n")
        file.detach()
    return count


def write_lines(path: Path, texts: Iterable[str]) -> int:
    """Write each text as one line, with spaces for its line breaks, and return the number of texts."""
    count = broken = 0
    with new_output(path) as file:
        for text in texts:
            lines = [line for line in map(str.strip, text.splitlines()) if line]
            count, broken = count + 1, broken + (len(lines) > 1)
            file.write(f"{' '.join(lines)}\n".encode())
    if broken:
        log.warning(f"{broken:,} text(s) have line breaks, which became spaces. An output in .jsonl keeps them.")
    return count


def _cell(value: Any) -> Any:
    """Return a value for a table, with an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and _needs_guard(value) else value


def without_guard(cell: str) -> str:
    """Return the text that `write_records` was given for this cell of a table."""
    return cell[1:] if cell.startswith("'") and _needs_guard(cell) else cell


def _needs_guard(text: str) -> bool:
    """Return True for a formula, and for a text that looks like a guarded one and would be read back as that."""
    bare = text.lstrip("'")
    return bare.lstrip(" ").startswith(_FORMULA_OPENINGS) and not bare.removeprefix("-").replace(".", "", 1).isdecimal()
