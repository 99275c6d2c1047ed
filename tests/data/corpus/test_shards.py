"""A large file is split, and its parts read as the whole does."""

import gzip
import io
import json
import textwrap

import pyarrow
import pyarrow.parquet
import pytest

from jbert.config import ReadConfig
from jbert.data.corpus import shards
from jbert.data.readers import parts
from jbert.data.readers.reader import Reader
from jbert.data.sources.find import find_files
from jbert.errors import UserError
from tests.support.crawls import distinct_texts, json_lines
from tests.support.helpers import read, write_files

TEXTS = [f"É {text}".replace(". ", ". Ü") for text in distinct_texts(60, words=40)]


def parquet(column):
    pyarrow.parquet.write_table(pyarrow.table({column: TEXTS}), content := io.BytesIO(), row_group_size=7)
    return content.getvalue()


SPLIT = {
    "a.jsonl": json_lines(TEXTS),
    "marked.json": "\ufeff" + "".join(json.dumps({"body": text, "id": 1}) + "\r\n" for text in TEXTS),
    "lines.txt": "\n".join(TEXTS),
    "paragraphs.txt": "\r\n \r\n\r\n".join(text.replace(". ", ".\r\n") for text in TEXTS).encode("cp1252"),
    "wrapped.txt": "\n\n\n".join(f"{textwrap.fill(text)}\n\n{textwrap.fill(text)}" for text in TEXTS),
    "wiki_00": "".join(f'<doc id="1" title="T">\nT\n\n{text}\n</doc>\n' for text in TEXTS),
    "a.parquet": parquet("text"),
}
WHOLE = {
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=1),
    "table.txt": "text,id\n" + "".join(f'"{text}\n{text}",1\n' for text in TEXTS),
    "wide.txt": "\n\n".join(TEXTS).encode("utf-16"),
    "compressed": gzip.compress("\n\n".join(TEXTS).encode()),
    "unnamed.parquet": parquet("body"),
}


def read_in_parts(path, **options):
    found = shards.shards_of(find_files([str(path)]), ReadConfig(), "", 1)
    assert len(found) > 2
    assert sum(shard.file_count for shard in found) == 1
    reader = Reader(ReadConfig(**options))
    return [list(reader.documents(file)) for shard in found for file in shard.files], reader


@pytest.fixture(autouse=True, params=[97, 1500])
def small_parts(request, monkeypatch):
    monkeypatch.setattr(shards, "PART_BYTES", request.param)
    monkeypatch.setattr(parts, "_BLOCK", 64)


@pytest.mark.parametrize("name", SPLIT | WHOLE)
def test_the_parts_hold_each_document_once(tmp_path, name):
    path = write_files(tmp_path, {name: (SPLIT | WHOLE)[name]}) / name
    options = {"encoding": "cp1252"} if name == "paragraphs.txt" else {}
    (found, reader), (expected, whole) = read_in_parts(path, **options), read(path, **options)
    assert [text for part in found for text in part] == expected
    assert len(expected) == len(TEXTS)
    assert (reader.skipped, reader.notices) == (whole.skipped, whole.notices)
    assert (sum(map(bool, found)) > 2) == (name in SPLIT)


def test_a_bad_record_is_named_by_its_line_in_the_whole_file_and_counted_once(tmp_path):
    path = write_files(tmp_path, {"a.jsonl": json_lines(TEXTS) + "{broken\n" + json_lines(TEXTS[:3])}) / "a.jsonl"
    with pytest.raises(UserError, match="line 61: not valid JSON"):
        read_in_parts(path)
    assert read_in_parts(path, skip_bad_records=True)[1].skipped.total() == 1
