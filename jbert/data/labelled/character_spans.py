"""Convert spans of characters, as doccano, Label Studio and Prodigy export entities, to a tag for each word."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import regex

from jbert.data.labelled.values import BadRecordError, Row, label_of, list_of
from jbert.data.readers.reading import Reading

WORD_OR_SIGN = regex.compile(r"[^\s\p{P}\p{S}\p{Han}]+|(?!\s)\X")

_COLUMNS = ("spans", "entities", "label", "labels", "ner", "annotations")
_STARTS, _ENDS = ("start", "start_offset", "startOffset"), ("end", "end_offset", "endOffset")


class Span(NamedTuple):
    """An entity's characters and its type."""

    start: int
    end: int
    kind: str


def with_data_inline(row: Row) -> Row:
    """Move up the fields that Label Studio keeps under `data`."""
    return row | row["data"] if isinstance(row.get("data"), dict) else row


def span_column(rows: Sequence[Row], named: str | None) -> str | None:
    """Return the column that holds spans, if any does. A list of tags is never empty beside a text."""
    names = [named] if named else _COLUMNS
    lists = {name: [cell for row in rows if (cell := list_of(row.get(name))) is not None] for name in names}
    for name, cells in lists.items():
        if any(isinstance(entry, list | dict) for cell in cells for entry in cell):
            return name
    if any(entry for cells in lists.values() for entry in cells):
        return None
    is_prodigy = any("_input_hash" in row for row in rows)  # Prodigy leaves `spans` out where there are none
    return next((name for name, cells in lists.items() if cells), "spans" if is_prodigy else None)


def tagged_words(text: str, cell: Any, reading: Reading) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the words and their tags. The text is split as for prediction, and also at each span's two ends."""
    spans = sorted(set(_spans(cell, text)))
    if any(one.end > other.start for one, other in itertools.pairwise(spans)):
        raise BadRecordError("spans overlap, and a word can have only one tag", "Keep the outer one")
    borders = sorted({border for span in spans for border in span[:2]})
    words, tags, number, last = [], [], 0, None
    for match in WORD_OR_SIGN.finditer(text):
        inside = borders[bisect.bisect_right(borders, match.start()) : bisect.bisect_left(borders, match.end())]
        if inside:
            reading.notice("where a span starts or ends inside a word, the word is split there")
        for start, end in itertools.pairwise([match.start(), *inside, match.end()]):
            while number < len(spans) and spans[number].end <= start:
                number += 1
            span = spans[number] if number < len(spans) and spans[number].start <= start else None
            words.append(text[start:end])
            tags.append("O" if span is None else f"{'I' if span is last else 'B'}-{span.kind}")
            last = span
    return tuple(words), tuple(tags)


def is_annotated(row: Row, column: str) -> bool:
    """Return False for a task that Label Studio exported although nobody has done it."""
    return column != "annotations" or "data" not in row or bool(_annotations(row.get(column)))


def _annotations(cell: Any) -> list[Any]:
    entries = [entry for entry in list_of(cell) or () if isinstance(entry, dict)]
    return [entry for entry in entries if "result" in entry and not entry.get("was_cancelled")]


def _spans(cell: Any, text: str) -> list[Span]:
    if cell not in (None, "") and list_of(cell) is None:
        raise BadRecordError("the spans are not a list")
    if not (annotations := _annotations(cell)):
        return [_span(entry, text) for entry in list_of(cell) or ()]
    versions = [
        sorted(_span(entry["value"], text) for entry in annotation["result"] if "labels" in entry.get("value", {}))
        for annotation in annotations
    ]
    if any(version != versions[0] for version in versions):
        raise BadRecordError("its annotations disagree", "Keep one")
    return versions[0]


def _span(entry: Any, text: str) -> Span:
    if isinstance(entry, dict):
        start, end = (next((entry[name] for name in names if name in entry), None) for names in (_STARTS, _ENDS))
        kind, quoted = entry.get("label", entry.get("labels", entry.get("type"))), entry.get("text")
    else:
        start, end, kind, quoted = [*entry, None][:4] if isinstance(entry, list) and len(entry) > 2 else [None] * 4
    if isinstance(kind, list) and len(kind) == 1:
        kind = kind[0]
    if not (isinstance(start, int) and isinstance(end, int)):
        raise BadRecordError("a span is not a start, an end and a label")
    if isinstance(quoted, str) and text[start:end].strip() != quoted.strip():
        # JavaScript counts an emoji as two characters.
        units = text.encode("utf-16-le")
        start, end = (len(units[: 2 * offset].decode("utf-16-le", "ignore")) for offset in (start, end))
        if text[start:end].strip() != quoted.strip():
            raise BadRecordError("a span's offsets do not point at its text", f"Mend those of `{quoted[:40]}`")
    if not 0 <= start < end <= len(text) or not text[start:end].strip():
        raise BadRecordError("a span lies outside the text, or is empty")
    return Span(start, end, label_of(kind))
