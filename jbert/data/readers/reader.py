"""Read each file of a corpus in its own format."""

from collections import Counter
from collections.abc import Iterator
from typing import BinaryIO

from jbert.config import ReadConfig
from jbert.data.corpus.sentences import cut_to_length
from jbert.data.readers import decoding
from jbert.data.readers.delimited import delimited_records
from jbert.data.readers.formats import COLUMNAR, as_text, opened, read_head
from jbert.data.readers.json_records import json_records
from jbert.data.readers.plain import read_plain
from jbert.data.readers.reading import MAX_DOCUMENT_CHARACTERS, Reading
from jbert.data.readers.records import read_records
from jbert.data.readers.wiki import OPENING_TAG, read_wiki
from jbert.data.sources.file import SourceFile


class Reader:
    """Reads files one after another, and keeps account of what it skipped and what it assumed."""

    def __init__(self, config: ReadConfig) -> None:
        self._config = config
        self.skipped: Counter[str] = Counter()
        self.notices: dict[str, str] = {}
        self.bytes_read = 0

    def documents(self, file: SourceFile) -> Iterator[str]:
        reading = Reading(file.path, self._config, self.skipped, self.notices)
        bytes_before = self.bytes_read
        with opened(file) as raw:
            for text in _read(file, raw, reading):
                if not raw.closed:
                    self.bytes_read = bytes_before + raw.tell()
                if text.strip():
                    yield from cut_to_length(text, MAX_DOCUMENT_CHARACTERS)
                else:
                    self.skipped["no text in the record"] += 1
        self.bytes_read = bytes_before + file.size


def _read(file: SourceFile, raw: BinaryIO, reading: Reading) -> Iterator[str]:
    if file.decode_records:
        numbered = enumerate(file.decode_records(file), 1)
        return read_records(((f"record {number}", record) for number, record in numbered), reading)

    head = read_head(raw)
    if COLUMNAR.match(head):
        from jbert.data.readers.columnar import columnar_records

        return read_records(columnar_records(decoding.decompress(raw), head, reading), reading)

    if not (text := as_text(file, raw, head, reading)):
        return iter(())
    stream, sample, kind = text
    if kind == "json":
        return read_records(json_records(stream, sample, reading), reading)
    if kind == "table":
        return read_records(delimited_records(stream, sample, reading), reading)
    if OPENING_TAG.match(sample.lstrip()):
        return read_wiki(stream, reading)
    return read_plain(stream, sample, reading)
