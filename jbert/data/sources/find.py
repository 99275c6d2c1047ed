"""From what users point at (files, folders, globs, buckets, data sets) to a list of files."""

import contextlib
import dataclasses
import glob
import hashlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from jbert.data.sources.file import PYTHON_DOCS, SourceFile, python_docs_file
from jbert.errors import UserError
from jbert.storage import buckets
from jbert.storage.files import cache_folder

TFDS_PREFIX = "tfds:"

# What Hugging Face `datasets` and Spark write beside their data.
_BOOKKEEPING = frozenset({"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "_SUCCESS"})
# These mark a work directory, a store or a vocabulary that was put inside the corpus's folder.
_OUR_OUTPUT = frozenset({"run.json", "store.json", "unfinished.json", "tokenizer_config.json"})


def find_files(inputs: Sequence[str]) -> list[SourceFile]:
    """Every file once, in an order that depends on the inputs' order and on names alone."""
    files: dict[str, SourceFile] = {}
    for pattern in inputs:
        found = _expand(pattern)
        if not found:
            raise UserError(f"No file matches {pattern}. Pass a file, a folder, or a glob in quotes.")
        for file in found:
            files.setdefault(file.path if "://" in file.path else os.path.abspath(file.path), file)
    return list(files.values())


def _expand(pattern: str) -> list[SourceFile]:
    if pattern == PYTHON_DOCS:
        return [python_docs_file()]
    if pattern.startswith(TFDS_PREFIX):
        from jbert.data.sources.tfds import open_dataset

        dataset = open_dataset(pattern.removeprefix(TFDS_PREFIX))
        return [dataclasses.replace(file, decode_records=dataset.records) for file in find_files(dataset.shards)]
    return sorted(_in_bucket(pattern) if "://" in pattern else _on_disk(pattern), key=lambda file: file.path)


def _is_data(path: str, folder: str) -> bool:
    parts = PurePosixPath(path.removeprefix(folder)).parts
    return bool(parts) and parts[-1] not in _BOOKKEEPING and not any(part.startswith(".") for part in parts)


def _on_disk(pattern: str) -> Iterator[SourceFile]:
    pattern = os.path.expanduser(pattern)
    named = os.path.exists(pattern)
    for match in [pattern] if named else glob.glob(pattern, recursive=True):
        if os.path.isdir(match):
            for folder, subfolders, names in os.walk(match, followlinks=True):
                if folder != match and _OUR_OUTPUT.intersection(names):
                    subfolders.clear()
                    continue
                paths = (os.path.join(folder, name) for name in names)
                yield from (SourceFile(path, os.path.getsize(path), True) for path in paths if _is_data(path, match))
        elif os.path.isfile(match):
            yield SourceFile(match, os.path.getsize(match), not named)
        else:
            raise UserError(f"{match} is not a regular file, and a corpus is read more than once. Save it to a file.")


def _in_bucket(pattern: str) -> Iterator[SourceFile]:
    storage = buckets.file_system(pattern)
    try:
        for match, details in storage.glob(pattern.rstrip("/"), detail=True).items():
            is_folder = details["type"] == "directory"
            for path, entry in (storage.find(match, detail=True) if is_folder else {match: details}).items():
                if not is_folder or (_is_data(path, match) and not path.endswith("/")):
                    checksum = entry.get("md5Hash") or entry.get("crc32c")
                    yield SourceFile(f"gs://{path}", int(entry["size"]), f"gs://{path}" != pattern, checksum)
    except FileNotFoundError:
        return
    except Exception as error:  # gcsfs, aiohttp and google-auth each have errors of their own
        raise buckets.unreachable(pattern, error) from None


def with_checksums(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Each file with a digest of its bytes. They are remembered, so an untouched corpus is not read again."""
    if all(file.checksum for file in files):
        return list(files)
    cache_folder().mkdir(parents=True, exist_ok=True)
    database = sqlite3.connect(cache_folder() / "digests.sqlite", timeout=60, isolation_level=None)
    with contextlib.closing(database):
        database.execute("PRAGMA synchronous = OFF")
        database.execute("CREATE TABLE IF NOT EXISTS digests (path BLOB PRIMARY KEY, stamp TEXT, digest TEXT)")
        return [dataclasses.replace(file, checksum=file.checksum or _digest(file, database)) for file in files]


def _digest(file: SourceFile, database: sqlite3.Connection) -> str:
    status = os.stat(file.path)
    path = os.fsencode(Path(file.path).resolve())
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    row = database.execute("SELECT digest FROM digests WHERE path = ? AND stamp = ?", (path, stamp)).fetchone()
    if row:
        return str(row[0])
    with open(file.path, "rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    database.execute("REPLACE INTO digests VALUES (?, ?, ?)", (path, stamp, digest))
    return digest
