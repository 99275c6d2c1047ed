import io
import sys

import pytest
import tensorflow_datasets as tfds

from jbert.data.sources.file import SourceFile
from jbert.data.sources.tfds import Dataset
from jbert.errors import UserError
from tests.support.datasets import build_tfds
from tests.support.helpers import read

TEXTS = [f"Zoë wrote note {number}.\nIt has two paragraphs." for number in range(12)]


@pytest.mark.parametrize("file_format", ["array_record", "parquet"])
def test_a_data_set_is_read_without_tensorflow(tmp_path, monkeypatch, file_format):
    build_tfds(tmp_path, TEXTS, file_format)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    for name in ("notes/20260101.en", "notes", "notes/20260101.en:1.0.0@train", tmp_path / "notes"):
        assert sorted(read(f"tfds:{name}")[0]) == sorted(TEXTS)
    assert read("tfds:notes@validation")[0] == TEXTS[:1]
    assert "tensorflow" not in sys.modules
    for name, expected in [("notes@test", "@train"), ("wikipedia/20230601.en", "tfds build wikipedia/20230601.en")]:
        with pytest.raises(UserError, match=expected):
            read(f"tfds:{name}")


def test_tfrecord_shards_are_read_too(tmp_path):
    from tensorboard.summary.writer.record_writer import RecordWriter

    builder = build_tfds(tmp_path, TEXTS, "array_record")
    for shard in builder.data_path.glob("*.array_record-*"):
        shard.unlink()
    info = builder.data_path / "dataset_info.json"
    info.write_text(info.read_text().replace('"array_record"', '"tfrecord"'))
    (shard,) = tfds.builder_from_directory(builder.data_path).info.splits["train"].filepaths
    with open(shard, "wb") as file:
        for text in TEXTS:
            RecordWriter(file).write(builder.info.features.serialize_example({"title": "A title", "text": text}))
    assert read(f"tfds:{builder.data_path}")[0] == TEXTS
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(UserError, match="cut short"):
        read(f"tfds:{builder.data_path}")


@pytest.mark.parametrize("place", [1, 9, 40, -1])
def test_a_tfrecord_with_a_wrong_checksum_is_refused(place):
    from tensorboard.summary.writer.record_writer import RecordWriter

    RecordWriter(written := io.BytesIO()).write(b"some record " * 9)
    content = bytearray(written.getvalue())
    content[place] ^= 1
    shard = SourceFile("shard", 0, open_member=lambda: io.BytesIO(content))
    with pytest.raises(UserError, match=r"shard is damaged.*wrong checksum"):
        list(Dataset([], "tfrecord", {}).records(shard))
