"""Read the documents of a corpus to search, and the queries, each with its id."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jbert.config import FieldConfig
from jbert.data.labelled.columns import TEXT, Columns
from jbert.data.labelled.source import Examples, Source
from jbert.data.labelled.values import Row, id_in, text_in
from jbert.data.readers.delimited import find_table
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError

_DOCUMENT = ("text", f"contents passage abstract doc {TEXT[1]}")
_QUERY = ("query question", "text")
_IDS = "docid documentid pid corpusid queryid"
_REGULAR_SHARE = 0.9


class Document(NamedTuple):
    """A text to search or to search for."""

    id: str  # where its file has no ids, its place there
    text: str


def read_documents(files: Sequence[SourceFile], config: FieldConfig, are_queries: bool = False) -> Iterator[Document]:
    """Yield a plain file's lines, or another file's records with their titles first. Blank ones are skipped."""
    is_empty = True
    for document in Examples(files, config, False, None, functools.partial(_read, are_queries)):
        if document.text:
            is_empty = False
            yield document
    if is_empty:
        raise UserError(f"{files[0].path} has no texts. Pass a file with a text on each line, or a table.")


def is_plain(source: Source) -> bool:
    """Return True if a file is lines of text, and not a table by its name, its header or a tab in each line."""
    text = source.text
    if not text or text.kind != "other" or all("\t" in line for line in text.first_lines()):
        return False
    cells = re.split("[,;|\t]", text.first_lines()[0])
    table = find_table(text.sample, source.schema) if len(cells) > 1 and source.schema.is_header(cells) else None
    return not (table and table.has_known_name and len(table.header) > 1 and table.regular_share > _REGULAR_SHARE)


def _read(are_queries: bool, source: Source) -> Iterator[Document]:
    if source.text and is_plain(source):
        return (Document(place, line) for place, line in source.lines(source.text))
    columns, records = source.table()
    text = _text_column(columns, _QUERY if are_queries else _DOCUMENT)
    has_titles = not are_queries and not source.config.text_field
    titles = [name for name in columns.called("title") if has_titles and name != text]
    index = next(iter(columns.called("id") or columns.called(_IDS)), columns.id)
    if not columns.has_header and columns.names[0] != text:
        index = columns.names[0]

    def document(place: str, row: Row) -> Document:
        parts = [*(id_in(row, title) or "" for title in titles), text_in(row, text, False)]
        return Document((id_in(row, index) or place).strip(), " ".join(map(str.strip, parts)).strip())

    return source.convert(records, document)


def _text_column(columns: Columns, usual: Sequence[str]) -> str:
    if name := columns.find("text_field", usual):
        return name
    prose = columns.prose()
    if not prose and not columns.has_header and len(columns.names) == 2:
        return columns.names[1]  # an id, and a text of one word
    if len(prose) != 1:
        raise columns.refusal("has no column that is plainly the text", "text_field")
    return prose[0]
