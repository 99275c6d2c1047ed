"""Digests of files, remembered so that an untouched corpus is not read again."""

import contextlib
import dataclasses
import hashlib
import logging
import os
import sqlite3
from collections.abc import Sequence
from pathlib import Path

from jbert.data.sources.file import SourceFile
from jbert.errors import first_line
from jbert.storage.files import cache_folder

log = logging.getLogger(__name__)


def with_checksums(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the files, each with a digest of its bytes: the one that the storage keeps, or else its SHA-256."""
    if all(file.checksum for file in files):
        return list(files)
    path = cache_folder() / "digests.sqlite"
    try:
        with contextlib.suppress(OSError):  # SQLite then says that it cannot open the file
            path.parent.mkdir(parents=True, exist_ok=True)
        return _through(path, files)
    except sqlite3.Error as error:
        log.warning(f"{path} cannot be used ({first_line(error)}), so the files' digests are computed anew.")
        if not isinstance(error, sqlite3.OperationalError):  # damaged, and not merely full or read-only
            with contextlib.suppress(OSError):
                path.unlink()
        return _through(":memory:", files)


def _through(cache: Path | str, files: Sequence[SourceFile]) -> list[SourceFile]:
    with contextlib.closing(sqlite3.connect(cache, timeout=60, isolation_level=None)) as database:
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
