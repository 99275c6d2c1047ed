"""The one path from a file to its records, which every command uses."""

import contextlib
import io
import re
import zipfile
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from jbert.data.readers import decoding, formats, parts, warc, web
from jbert.data.readers.delimited import table_records
from jbert.data.readers.fields import Schema
from jbert.data.readers.json_records import has_a_row_to_a_line, json_records
from jbert.data.readers.reading import Reading, Record
from jbert.data.readers.web import wiki_records
from jbert.data.sources.compression import decompress, decompression_errors
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError, first_line

_HEAD_BYTES = 2**20
_SAMPLE_CHARACTERS = 2**18
_LIKE_UTF16 = re.compile(rb"(?:[^\x00]\x00){16}|(?:\x00[^\x00]){16}")


class OpenFile:
    """A file whose format has been recognised. It can be read once, as records or through `text`."""

    def __init__(self, file: SourceFile, raw: BinaryIO, reading: Reading) -> None:
        self.file, self.raw, self.reading = file, raw, reading
        self.sample = ""  # the decoded beginning, even of a file that is skipped
        self.text: formats.Text | None = None
        self._head = b"" if file.decode_records else _head_of(raw, file.path)
        reading.encoding = decoding.declared_encoding(self._head, reading.config.encoding)
        self.format = "data set" if file.decode_records else formats.binary_format(file.path, self._head)
        if not self.format:
            self.text = self._decoded()
            self.format = self.text.kind if self.text else None

    def records(self, schema: Schema) -> Iterator[Record]:
        """Yield the records of this part of the file. A page or an article is a record with the field `text`."""
        file, text, reading = self.file, self.text, self.reading
        if file.decode_records:
            yield from ((f"record {number}", row) for number, row in enumerate(file.decode_records(file), 1))
        elif self.format == "columnar":
            from jbert.data.readers.columnar import columnar_records

            yield from columnar_records(decompress(self.raw), self._head, file.part, schema, reading)
        elif text and text.kind == "json":
            stream = self.part(text, parts.LINE_END if has_a_row_to_a_line(text.sample) else None)
            yield from json_records(stream, text.sample, schema, reading)
        elif text and text.kind == "wiki":
            yield from wiki_records(self.part(text, parts.WIKI_ARTICLE), reading)
        elif file.part[0]:
            return  # the other formats cannot be split, so the first part reads all of the file
        elif text:
            yield from table_records(file, text, schema, reading)
        elif self.format == "page":
            yield from web.page_records(decompress(self.raw), reading)
        elif self.format:
            yield from web.warc_records(self.raw, reading)

    def part(self, text: formats.Text, border: bytes | None) -> TextIO:
        return parts.open_part(self.file, self.raw, text, border, self.reading)

    def _decoded(self) -> formats.Text | None:
        """Open the file as text, or return None if it is empty, or is no text and the user did not name it."""
        file, head, reading = self.file, self._head, self.reading
        is_cut = len(head) == _HEAD_BYTES
        decoded = decoding.open_text(io.BytesIO(head), reading, newline="").read()
        self.sample = re.sub(r"\r\n?", "\n", decoded[:-1] if is_cut else decoded)  # the cut may split a character
        if not self.sample.strip() and not is_cut:
            reason = "empty file"
        elif complaint := formats.why_not_text(head, self.sample):
            if not file.in_folder or _LIKE_UTF16.match(head):
                raise UserError(f"{file.path} {complaint}.")
            reason = "file that is not text"
            reading.notice(f"skipped, as it {complaint}")
        else:
            decoding.check_sample(self.sample, reading)
            content, kind = decompress(self.raw), formats.text_format(file.path, self.sample)
            stream, sample = decoding.open_text(content, reading), self.sample[:_SAMPLE_CHARACTERS]
            return formats.Text(stream, sample, kind, "\n" in decoded, is_compressed=content is not self.raw)
        if not file.part[0]:  # a file is counted once, by its first part
            reading.skipped[reason] += 1
        return None


def _head_of(raw: BinaryIO, path: str) -> bytes:
    try:
        return decompress(raw).read(_HEAD_BYTES)
    except decompression_errors():
        if warc.NAME.search(path) or warc.OPENING.match(decompress(raw).read(16)):
            return b"WARC/1.0\n"  # its reader finds the damaged record
        raise


@contextlib.contextmanager
def open_file(file: SourceFile, reading: Reading) -> Iterator[OpenFile]:
    """Open a file of any format, and turn the errors of a damaged one into messages."""
    try:
        with file.open() as raw, parts.true_line_numbers(file, reading):
            yield OpenFile(file, raw, reading)
    except decompression_errors(zipfile.BadZipFile, UnicodeError) as error:
        raise UserError(
            f"Cannot read {file.path}: {first_line(error)}. If it is damaged or cut short, fetch it again."
        ) from None
