"""One file of a corpus, wherever it lies, and its digest, which is remembered so that it is not read again."""

import contextlib
import dataclasses
import hashlib
import io
import logging
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from jbert.errors import UserError, first_line
from jbert.storage import buckets
from jbert.storage.files import cache_folder

log = logging.getLogger(__name__)

PYTHON_DOCS = "builtin:python-docs"


@dataclasses.dataclass(frozen=True)
class SourceFile:
    """A file's path and size, and how to open it."""

    path: str
    size: int
    name: str = ""  # its path below the folder, glob or archive that the user named; empty if they named the file
    checksum: str | None = None  # where the storage knows one
    decode_records: Callable[["SourceFile"], Iterator[dict[str, Any]]] | None = None  # for a data set's shards
    open_member: Callable[[], BinaryIO] | None = None  # for a member of an archive, or a sheet
    part: tuple[int, int] = (0, 1)  # the part's index and the number of parts, if a large file is split

    @property
    def in_folder(self) -> bool:
        """Return True if the user did not name the file itself, so that it may be skipped if it is not text."""
        return bool(self.name)

    @property
    def is_portable(self) -> bool:
        """Return True if another process can open it."""
        return not (self.decode_records or self.open_member)

    def open(self) -> BinaryIO:
        if self.open_member:
            return self.open_member()
        if self.path == PYTHON_DOCS:
            return io.BytesIO(_python_docs())
        if "://" in self.path:
            return buckets.file_system(self.path).open(self.path)
        return open(self.path, "rb")


def python_docs_file() -> SourceFile:
    text = _python_docs()
    return SourceFile(PYTHON_DOCS, len(text), checksum=hashlib.sha256(text).hexdigest())


def _python_docs() -> bytes:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UserError("This Python came without its documentation. Pass --config.data.train=YOUR_TEXT.") from None
    documents = []
    for topic in dict.fromkeys(topics.values()):
        # Prose only: code, headings and tables do not open with a capital and close with a stop.
        blocks = (" ".join(block.split()) for block in topic.split("\n\n"))
        documents.append([block for block in blocks if block.endswith(".") and block[0].isupper()])
    seen: set[str] = set()  # topics repeat each other's paragraphs, which would leak into the held-out text
    kept = []
    for paragraphs in sorted(documents, key=len):
        kept.append("\n".join(paragraph for paragraph in paragraphs if paragraph not in seen))
        seen.update(paragraphs)
    return "\n\n".join(filter(None, kept)).encode()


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
