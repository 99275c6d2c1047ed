"""Read the members of zip and tar archives in place, without unpacking them to disk."""

import contextlib
import functools
import io
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import BinaryIO, cast

from jbert.data.sources.compression import decompress, decompression_errors
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError, first_line

ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz|zst))$", re.IGNORECASE)

_BLOCK = 2**20
_READ_AHEAD = 2**27  # bytes of a tar's members that are held in memory
_ENCRYPTED = 0x1  # a bit in a zip member's flags


def members(archive: SourceFile) -> list[SourceFile]:
    """Return the archive's regular files, sorted by name."""
    with _refusing_damage(archive):
        files = _zip_members(archive) if archive.path.lower().endswith(".zip") else _Tar(archive).members()
        return sorted(files, key=lambda file: file.path)


def checksum_of(stream: BinaryIO) -> str:
    """Return the checksum that an archive's member with this content has."""
    checksum = size = 0
    while block := stream.read(_BLOCK):
        checksum, size = zlib.crc32(block, checksum), size + len(block)
    return f"{checksum:08x}:{size}"


@contextlib.contextmanager
def _refusing_damage(archive: SourceFile) -> Iterator[None]:
    try:
        yield
    except decompression_errors(zipfile.BadZipFile, tarfile.TarError, NotImplementedError) as error:
        raise UserError(f"Cannot read {archive.path}: {first_line(error)}. Fetch it again, or unpack it.") from None


def _zip_members(archive: SourceFile) -> Iterator[SourceFile]:
    contents = zipfile.ZipFile(archive.open() if archive.open_member or "://" in archive.path else archive.path)

    def open_member(entry: zipfile.ZipInfo) -> BinaryIO:
        with _refusing_damage(archive):
            return cast(BinaryIO, contents.open(entry))

    for entry in contents.infolist():
        if entry.flag_bits & _ENCRYPTED:
            raise UserError(f"{archive.path} has a password. Unpack it, and pass the folder.")
        if not entry.is_dir():
            name, checksum = entry.filename.replace("\\", "/"), f"{entry.CRC:08x}:{entry.file_size}"
            opener = functools.partial(open_member, entry)
            yield SourceFile(f"{archive.path}/{name}", entry.file_size, name, checksum, open_member=opener)


class _Tar:
    """A tar archive. A compressed one can only be read from its start, so each pass fetches many small members."""

    def __init__(self, archive: SourceFile) -> None:
        self._archive = archive
        self._entries: dict[str, tarfile.TarInfo] = {}
        self._fetched: dict[str, bytes] = {}

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tarfile.TarFile]:
        with self._archive.open() as raw, tarfile.open(fileobj=decompress(raw), mode="r:") as contents:
            yield contents

    def members(self) -> list[SourceFile]:
        files = {}
        with self._opened() as contents:
            for entry in contents:
                if entry.isfile():
                    checksum, name = checksum_of(_stream(contents, entry)), entry.name.removeprefix("./")
                    self._entries[name] = entry
                    path, opener = f"{self._archive.path}/{name}", functools.partial(self._open, name)
                    files[name] = SourceFile(path, entry.size, name, checksum, open_member=opener)
            # Reading to the end checks the compression's own checksum.
            while contents.fileobj and contents.fileobj.read(_BLOCK):
                pass
        return list(files.values())

    def _open(self, name: str) -> BinaryIO:
        if self._entries[name].size > _READ_AHEAD:
            with contextlib.ExitStack() as stack:
                member = _stream(stack.enter_context(self._opened()), self._entries[name])
                return cast(BinaryIO, _LargeMember(member, stack.pop_all()))
        if name not in self._fetched:
            self._fetch_from(name)
        return io.BytesIO(self._fetched[name])

    def _fetch_from(self, first: str) -> None:
        names, size = [], 0
        for name in sorted(name for name in self._entries if name >= first):
            size += self._entries[name].size
            if size > _READ_AHEAD:
                break
            names.append(name)
        self._fetched = {}
        with _refusing_damage(self._archive), self._opened() as contents:
            for name in sorted(names, key=lambda name: self._entries[name].offset):
                self._fetched[name] = _stream(contents, self._entries[name]).read()


class _LargeMember(io.BufferedReader):
    """A member that is streamed from its archive, and closes the archive when it is closed."""

    def __init__(self, member: BinaryIO, archive: contextlib.ExitStack) -> None:
        super().__init__(cast(io.RawIOBase, member))
        self._archive = archive

    def close(self) -> None:
        with self._archive:
            super().close()


def _stream(contents: tarfile.TarFile, entry: tarfile.TarInfo) -> BinaryIO:
    return cast(BinaryIO, contents.extractfile(entry))
