"""A corpus as shards: the units of work that is shared out, and of resuming it. They depend on the files alone."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from jbert.config import ReadConfig
from jbert.data.readers.decoding import COMPRESSED_SUFFIXES
from jbert.data.readers.formats import format_suffix
from jbert.data.readers.web import HTML_NAME
from jbert.data.sources.file import SourceFile, with_checksums
from jbert.version import READING

PART_BYTES = 16_000_000  # a larger file is split, where its format allows

_READ_WHOLE = (*COMPRESSED_SUFFIXES, ".csv", ".tsv", ".warc", ".wet", ".arrow")
_KEYED_OPTIONS = ("encoding", "layout", "text_field", "skip_bad_records", "drop_duplicates")


class Shard(NamedTuple):
    """Small files that are read together, or one file, or a part of one."""

    number: int
    files: list[SourceFile]
    name: str  # by its content, so that an edit elsewhere does not void the work done on it

    @property
    def size(self) -> int:
        return sum(file.size // file.part[1] for file in self.files)

    @property
    def is_portable(self) -> bool:
        return all(file.is_portable for file in self.files)

    @property
    def file_count(self) -> int:
        """The number of files that begin in this shard."""
        return sum(not file.part[0] for file in self.files)


def total_size(shards: Sequence[Shard]) -> int:
    return sum(shard.size for shard in shards)


def source_key(files: Sequence[SourceFile], config: ReadConfig, purpose: str) -> str:
    """Return a key that changes with the files' content and with how they are read, and not with their paths."""

    def kind(path: str) -> str:
        return ".html" if HTML_NAME.search(path) else format_suffix(path)

    contents = [(file.checksum, kind(file.path)) for file in with_checksums(files)]
    options = [getattr(config, name) for name in _KEYED_OPTIONS]
    return hashlib.sha256(json.dumps([contents, options, purpose]).encode()).hexdigest()[:24]


def shards_of(files: Sequence[SourceFile], config: ReadConfig, purpose: str, group_bytes: int) -> list[Shard]:
    """Split large files into parts, and gather small ones into groups of about `group_bytes`."""
    groups: list[list[SourceFile]] = []
    room = 0
    for file in with_checksums(files):
        is_whole = not file.is_portable or PurePosixPath(file.path).suffix.lower() in _READ_WHOLE
        if (count := 1 if is_whole else -(-file.size // PART_BYTES)) > 1:
            groups += [[dataclasses.replace(file, part=(number, count))] for number in range(count)]
            room = -1
            continue
        if file.size > room or not groups:
            groups.append([])
            room = group_bytes
        groups[-1].append(file)
        room -= file.size
    return [
        Shard(number, group, f"{number}-{source_key(group, config, f'{purpose} {READING} {group[0].part}')}")
        for number, group in enumerate(groups)
    ]
