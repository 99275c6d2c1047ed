"""Read data sets that tensorflow-datasets has prepared, without TensorFlow and without downloading any."""

import dataclasses
import itertools
import os
import re
import struct
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import google_crc32c

from jbert.data.sources.file import SourceFile
from jbert.data.sources.values import MAX_RECORD_SIZE, plain_value, with_class_names
from jbert.errors import ServiceError, UserError, first_line, require_extra
from jbert.storage import buckets

_NAME = re.compile(r"(?P<name>.+?)(?::(?P<version>\d+\.\d+\.\d+))?(?:@(?P<split>[\w-]+))?")
_TFRECORD_HEADER = struct.Struct("<QI")  # the length and its checksum


@dataclasses.dataclass(frozen=True)
class Dataset:
    """One split of a prepared TFDS data set."""

    shards: list[str]
    file_format: str
    features: Any

    def records(self, shard: SourceFile) -> Iterator[dict[str, Any]]:
        read = {"array_record": _array_records, "parquet": _parquet_records, "tfrecord": _tfrecords}[self.file_format]
        try:
            classes = {name: getattr(feature, "names", None) for name, feature in self.features.items()}
            with shard.open() as stream:
                for record in read(shard, stream):
                    example = self.features.deserialize_example_np(record)
                    yield {name: with_class_names(plain_value(value), classes[name]) for name, value in example.items()}
        except (UserError, ServiceError):
            raise
        except Exception as error:  # protobuf, ArrayRecord and Arrow each have errors of their own
            raise UserError(f"{shard.path} is damaged ({first_line(error)}). Build the data set again.") from None


def open_dataset(spec: str) -> Dataset:
    """Open `NAME[/CONFIG][:VERSION][@SPLIT]` under TFDS_DATA_DIR. NAME may be the path of a data set's folder."""
    tfds = require_extra("tensorflow_datasets", "tfds", f"tfds:{spec}")
    parts = _NAME.fullmatch(spec)
    if not parts:
        raise UserError("tfds: needs the name of a data set after it, as in tfds:wikipedia/20230601.en.")
    info = tfds.builder_from_directory(_find_folder(parts["name"], parts["version"])).info
    split = parts["split"] or ("train" if len(info.splits) != 1 else next(iter(info.splits)))
    if split not in list(info.splits):
        raise UserError(f"tfds:{spec} has no split {split}. End its name with one of: @{', @'.join(info.splits)}.")
    file_format = info.file_format.value if info.file_format else "tfrecord"
    if file_format not in ("array_record", "parquet", "tfrecord"):
        raise UserError(f"tfds:{spec} is stored as {file_format}. Build it again with --file_format=array_record.")
    return Dataset([str(path) for path in info.splits[split].filepaths], file_format, info.features)


def _find_folder(name: str, version: str | None) -> Any:
    """Return the folder of the version asked for, or of the newest."""
    from etils import epath

    root = epath.Path(os.path.expanduser(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"))
    base = epath.Path(name) if "://" in name or name.startswith(("/", ".")) else root / name
    if buckets.is_remote(base):
        base = epath.Path(buckets.bucket_path(str(base)))  # TFDS then reads through jbert's client
    patterns = ("dataset_info.json", "*/dataset_info.json", "*/*/dataset_info.json")
    folders = [path.parent for pattern in patterns for path in base.glob(pattern)]
    folders = [path for path in folders if re.fullmatch(r"\d+\.\d+\.\d+", path.name) and version in (None, path.name)]
    if not folders:
        raise UserError(
            f"The data set {name} is not prepared in {base}. Build it with `tfds build {name} "
            "--file_format=array_record`, or set TFDS_DATA_DIR to the folder that holds it."
        )
    configs = sorted({path.parent.name for path in folders})
    if len(configs) > 1:
        raise UserError(f"The data set {name} has several configs. Name one, as in tfds:{name}/{configs[0]}.")
    return max(folders, key=lambda path: tuple(map(int, path.name.split("."))))


def _array_records(shard: SourceFile, _: BinaryIO) -> Iterator[bytes]:
    """Yield a shard's records. ArrayRecord reads only local files, so a shard in a bucket is copied first."""
    if not buckets.is_remote(shard.path):
        yield from _local_array_records(shard.path)
        return
    with tempfile.NamedTemporaryFile(prefix="jbert-shard-") as copy:
        try:
            buckets.file_system(shard.path).get_file(shard.path, copy.name)
        except OSError as error:
            raise UserError(
                f"{shard.path} cannot be copied to {copy.name} ({first_line(error)}). "
                "Check that you may read it, and that TMPDIR has room for a shard."
            ) from None
        yield from _local_array_records(copy.name)


def _local_array_records(path: str) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(path)
    try:
        if not reader.ok():
            raise ValueError("not an ArrayRecord file")
        yield from (reader.read() for _ in range(reader.num_records()))
    finally:
        reader.close()


def _parquet_records(_: SourceFile, stream: BinaryIO) -> Iterator[bytes]:
    import pyarrow.parquet

    for batch in pyarrow.parquet.ParquetFile(stream).iter_batches(64):
        yield from batch.column(0).to_pylist()


def _tfrecords(shard: SourceFile, stream: BinaryIO) -> Iterator[bytes]:
    """Yield the records of TFDS's default format, which TFDS itself reads only through TensorFlow."""
    for number in itertools.count(1):
        if not (header := stream.read(_TFRECORD_HEADER.size)):
            return
        length, checksum = _TFRECORD_HEADER.unpack(header)
        if checksum != _masked_crc(header[:8]):
            raise ValueError(f"the length of record {number} has a wrong checksum")
        if length > MAX_RECORD_SIZE:
            raise UserError(
                f"{shard.path}, record {number}: over the limit of {MAX_RECORD_SIZE:,} bytes. Split it into documents."
            )
        record = stream.read(length + 4)  # and its checksum
        if len(record) < length + 4:
            raise ValueError("cut short")
        if int.from_bytes(record[length:], "little") != _masked_crc(record[:length]):
            raise ValueError(f"record {number} has a wrong checksum")
        yield record[:length]


def _masked_crc(content: bytes) -> int:
    """Return the CRC-32C, rotated and offset as the TFRecord format stores it."""
    crc = google_crc32c.value(content)
    return int((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
