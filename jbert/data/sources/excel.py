"""Turn each sheet of an Excel workbook into a CSV file, so that a sheet is read as any other table is."""

import csv
import datetime
import functools
import hashlib
import io
import re
import warnings
import zipfile
from typing import Any

from jbert.data.sources.file import SourceFile
from jbert.errors import UserError, first_line

WORKBOOK = re.compile(r"\.xls[xm]$", re.IGNORECASE)

_MAX_UNPACKED_BYTES = 2**30
_MAX_SHEET_CHARACTERS = 2**28  # a cell may refer to a text that the workbook stores once


def sheets(workbook: SourceFile) -> list[SourceFile]:
    """Return the sheets that are visible and not empty."""
    import openpyxl

    try:
        with workbook.open() as raw, warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles
            if sum(entry.file_size for entry in zipfile.ZipFile(raw).infolist()) > _MAX_UNPACKED_BYTES:
                raise _too_large(workbook)
            book = openpyxl.load_workbook(raw, read_only=True, data_only=True)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            tables = {sheet.title: _as_csv(sheet, workbook) for sheet in visible}
    except (UserError, OSError):
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each have errors of their own
        raise UserError(
            f"Cannot read {workbook.path}: {first_line(error)}. Save it again without a password, or as CSV."
        ) from None
    return [
        SourceFile(
            f"{workbook.path}/{title}",
            len(table),
            title,
            hashlib.sha256(table).hexdigest(),
            open_member=functools.partial(io.BytesIO, table),
        )
        for title, table in tables.items()
        if table
    ]


def _as_csv(sheet: Any, workbook: SourceFile) -> bytes:
    sheet.reset_dimensions()  # some programs state too small a size
    rows, size = [], 0
    for values in sheet.iter_rows(values_only=True):
        cells = list(map(_as_text, values))
        size += len(cells) + sum(map(len, cells))
        if size > _MAX_SHEET_CHARACTERS:
            raise _too_large(workbook)
        while cells and not cells[-1]:
            cells.pop()
        rows.append(cells)
    while rows and not rows[-1]:
        rows.pop()
    if not rows:
        return b""
    width, table = max(map(len, rows)), io.StringIO()
    if width * len(rows) > _MAX_SHEET_CHARACTERS:
        raise _too_large(workbook)
    csv.writer(table, quoting=csv.QUOTE_ALL).writerows(cells + [""] * (width - len(cells)) for cells in rows)
    return table.getvalue().encode("utf-8-sig", "surrogatepass")  # the mark overrules an --encoding for other files


def _as_text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else str(unescape(str(value)))


def _too_large(workbook: SourceFile) -> UserError:
    return UserError(f"{workbook.path} is over the size limit for a workbook, which is read whole. Save it as CSV.")
