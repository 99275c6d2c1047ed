"""Choose each file's format from its name and its first bytes."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import BinaryIO

from jbert.config import ReadConfig
from jbert.data.readers import decoding
from jbert.data.readers.delimited import delimited_records
from jbert.data.readers.json_records import json_records
from jbert.data.readers.plain import read_plain
from jbert.data.readers.reading import MAX_DOCUMENT_CHARACTERS, Reading, option
from jbert.data.readers.records import read_records
from jbert.data.readers.wiki import OPENING_TAG, read_wiki
from jbert.data.sentences import cut_to_length
from jbert.data.source_file import SourceFile
from jbert.errors import UserError, first_line

_SAMPLE_BYTES = 2**20
_SAMPLE_CHARACTERS = 2**18
_COLUMNAR = re.compile(rb"PAR1[\x00-\x1f]|ARROW1\x00|\xff\xff\xff\xff")
_JSON_OPENING = re.compile(r'\[\s*(\{\s*"|"[^\n]*"\s*[,\]])|\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
_NOT_TEXT = {
    rb"PK\x03\x04|(?s:.{257})ustar|7z\xbc\xaf|Rar!\x1a": "is an archive or Office file. Unpack it, or save it as text",
    rb"%PDF-": "is a PDF. Extract its text first, with pdftotext for one",
    rb"\s*(<\?xml[^>]*>\s*)?<mediawiki": "is a raw MediaWiki dump. Run WikiExtractor on it first",
    rb"(?i)\s*(<!doctype html|<html[\s>])": "is a web page. Extract its text first",
}


def format_suffix(path: str) -> str:
    """The part of a name that bears on how the file is read, or nothing."""
    name = PurePosixPath(path.lower())
    suffix = name.with_suffix("").suffix if name.suffix in decoding.COMPRESSED_SUFFIXES else name.suffix
    return suffix if suffix in (".json", ".jsonl", ".ndjson", ".csv", ".tsv") else ""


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
        try:
            with file.open() as raw:
                for text in _read(file, raw, reading):
                    if not raw.closed:
                        self.bytes_read = bytes_before + raw.tell()
                    if text.strip():
                        yield from cut_to_length(text, MAX_DOCUMENT_CHARACTERS)
                    else:
                        self.skipped["no text in the record"] += 1
        except (*decoding.DECOMPRESSION_ERRORS, UnicodeError) as error:
            raise UserError(
                f"Cannot read {file.path}: {first_line(error)}. If it is damaged or cut short, fetch it again."
            ) from None
        self.bytes_read = bytes_before + file.size


def _read(file: SourceFile, raw: BinaryIO, reading: Reading) -> Iterator[str]:
    if file.decode_records:
        numbered = enumerate(file.decode_records(file), 1)
        return read_records(((f"record {number}", record) for number, record in numbered), reading)

    head = decoding.decompress(raw).read(_SAMPLE_BYTES)
    if _COLUMNAR.match(head):
        from jbert.data.readers.columnar import columnar_records

        return read_records(columnar_records(decoding.decompress(raw), head, reading), reading)

    encoding = decoding.declared_encoding(head, reading)
    sample = re.sub(r"\r\n?", "\n", head.decode(encoding or "utf-8", "replace"))
    if not sample.strip() and len(head) < _SAMPLE_BYTES:
        reading.skipped["empty file"] += 1
        return iter(())
    if complaint := _why_not_text(head, sample):
        if not file.in_folder or re.match(rb"(?:[^\x00]\x00){16}|(?:\x00[^\x00]){16}", head):
            raise UserError(f"{file.path} {complaint}.")
        reading.skipped["file that is not text"] += 1
        reading.notice(f"skipped, as it {complaint}")
        return iter(())

    suffix = format_suffix(file.path)
    is_json = "json" in suffix or (not suffix and bool(_JSON_OPENING.match(sample.lstrip())))
    encoding = encoding or ("utf-8" if is_json else decoding.guess_encoding(decoding.decompress(raw), reading))
    sample = re.sub(r"\r\n?", "\n", head.decode(encoding, "replace"))[:_SAMPLE_CHARACTERS]
    stream = decoding.open_text(decoding.decompress(raw), encoding)
    if is_json:
        return read_records(json_records(stream, sample, reading), reading)
    if suffix:
        return read_records(delimited_records(stream, sample, reading), reading)
    if OPENING_TAG.match(sample.lstrip()):
        return read_wiki(stream, reading)
    return read_plain(stream, sample, reading)


def _why_not_text(head: bytes, sample: str) -> str | None:
    known = next((complaint for magic, complaint in _NOT_TEXT.items() if re.match(magic, head)), None)
    if not known and sample.count("\x00", 0, 4096) > 3:  # fixed-width exports leave the odd one
        return f"is not text. If it is UTF-16 without a byte order mark, pass {option('encoding', 'utf-16-le')}"
    return known
