"""List the files at what users name: files, folders, globs, archives, buckets and data sets."""

import dataclasses
import functools
import glob
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from jbert.data.sources import archives, excel
from jbert.data.sources.bookkeeping import data_among
from jbert.data.sources.file import PYTHON_DOCS, SourceFile, python_docs_file
from jbert.data.sources.splits import roles_of
from jbert.errors import UserError
from jbert.storage import buckets, in_memory

log = logging.getLogger(__name__)

TFDS_PREFIX = "tfds:"

_PATTERN = re.compile(r"[*?\[]")


def find_files(inputs: Sequence[str], skipped: Counter[str] | None = None) -> list[SourceFile]:
    """Return every file once, in an order that depends only on the inputs' order and on names.

    The archives that give no files are counted in `skipped`.
    """
    files: dict[str, SourceFile] = {}
    for pattern in inputs:
        matches = _expand(pattern, Counter() if skipped is None else skipped)
        if not matches:
            raise UserError(f"No file matches {pattern}. Pass a file, a folder, or a glob in quotes.")
        for file in matches:
            files.setdefault(file.path if "://" in file.path else os.path.abspath(file.path), file)
    return list(files.values())


def _expand(pattern: str, skipped: Counter[str]) -> list[SourceFile]:
    if pattern == PYTHON_DOCS:
        return [python_docs_file()]
    if pattern.startswith(in_memory.PREFIX):
        return [in_memory.require(pattern, pattern.rpartition(":")[2])]
    if pattern.startswith(TFDS_PREFIX):
        from jbert.data.sources.tfds import open_dataset

        dataset = open_dataset(pattern.removeprefix(TFDS_PREFIX))
        return [dataclasses.replace(file, decode_records=dataset.records) for file in find_files(dataset.shards)]
    pattern = os.path.expanduser(pattern)
    files = sorted(_listed(pattern), key=lambda file: file.path)
    return _unpacked(files, skipped) if files else _inside_archive(pattern)


def _listed(pattern: str) -> list[SourceFile]:
    is_named, matches = _in_bucket(pattern) if "://" in pattern else _on_disk(pattern)
    listing = []
    for match, files in matches.items():
        # Below a glob, names start at its first part that varies.
        depth = next((n for n, part in enumerate(PurePosixPath(pattern).parts) if _PATTERN.search(part)), 0)
        prefix = () if is_named else PurePosixPath(match).parts[depth:]
        if any(file.in_folder for file in files):
            files = data_among(files, match)
        listing += [dataclasses.replace(file, name="/".join(filter(None, [*prefix, file.name]))) for file in files]
    return listing if is_named else data_among(listing, pattern)


def _on_disk(pattern: str) -> tuple[bool, dict[str, list[SourceFile]]]:
    """Return whether the pattern is a plain name, and the files of each match."""

    def files(match: str) -> Iterator[SourceFile]:
        if os.path.isfile(match):
            yield SourceFile(match, os.path.getsize(match))
        elif not os.path.isdir(match):
            raise UserError(f"{match} is not a regular file, and a corpus is read more than once. Save it to a file.")
        for folder, subfolders, names in os.walk(match, followlinks=True):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            for name in names:
                path = os.path.join(folder, name)
                size = 0 if name.startswith(".") else os.path.getsize(path)  # an editor's lock is a broken link
                yield SourceFile(path, size, os.path.relpath(path, match))

    named = os.path.exists(pattern)
    return named, {match: list(files(match)) for match in ([pattern] if named else glob.glob(pattern, recursive=True))}


def _in_bucket(pattern: str) -> tuple[bool, dict[str, list[SourceFile]]]:
    storage, matches = buckets.file_system(pattern), {}
    try:
        for match, details in buckets.with_hashes(storage.glob(pattern.rstrip("/"), detail=True)).items():
            entries = storage.find(match, detail=True) if details["type"] == "directory" else {match: details}
            matches[f"gs://{match}"] = [
                SourceFile(
                    f"gs://{path}",
                    int(entry["size"]),
                    path.removeprefix(match).lstrip("/"),
                    entry.get("md5Hash") or entry.get("crc32c"),
                )
                for path, entry in buckets.with_hashes(entries).items()
                if not path.endswith("/")
            ]
    except FileNotFoundError:
        pass
    except Exception as error:  # gcsfs, aiohttp and google-auth each have errors of their own
        raise buckets.unreachable(pattern, error) from None
    return not _PATTERN.search(pattern), matches


def _unpacked(files: Sequence[SourceFile], skipped: Counter[str], with_archives: bool = True) -> list[SourceFile]:
    """Replace each archive and workbook with what it holds."""
    unpacked, by_name_and_size = [], defaultdict(list)
    for file in files:
        by_name_and_size[PurePosixPath(file.path).name, file.size].append(file)

    @functools.cache
    def checksums(name: str, size: int) -> set[str]:
        return set(map(_checksum, by_name_and_size[name, size]))

    for file in files:
        if with_archives and archives.ARCHIVE.search(file.path):
            inside = data_among(archives.members(file), file.path)
            if all(member.checksum in checksums(PurePosixPath(member.path).name, member.size) for member in inside):
                reason = "whose files lie unpacked beside it" if inside else "with no data"
                log.info(f"Skipped {file.path}, an archive {reason}.")
                skipped[f"archive {reason}"] += 1
                continue
            inside = _unpacked(inside, skipped, with_archives=False)
        elif excel.WORKBOOK.search(file.path):
            inside = _checked_sheets(file)
        else:
            unpacked.append(file)
            continue
        if len(inside) == 1:
            unpacked.append(dataclasses.replace(inside[0], name=file.name))
        else:
            unpacked += [dataclasses.replace(part, name=f"{file.name}/{part.name}".lstrip("/")) for part in inside]
    return unpacked


def _checksum(file: SourceFile) -> str:
    with file.open() as stream:
        return archives.checksum_of(stream)


def _checked_sheets(workbook: SourceFile) -> list[SourceFile]:
    sheets = excel.sheets(workbook)
    if len(sheets) > 1 and roles_of(sheets).other:
        raise UserError(
            f"{workbook.path} has several sheets: {', '.join(sheet.name for sheet in sheets)}. "
            f"Name the one to read after a slash, as in {sheets[0].path}."
        )
    return sheets


def _inside_archive(pattern: str) -> list[SourceFile]:
    """Return the files at a path such as `data.zip/train.csv`, `data.zip/folder` or `book.xlsx/Sheet1`."""
    for slash in re.finditer("/", pattern):
        outer, inner = pattern[: slash.start()], pattern[slash.end() :].strip("/")
        is_workbook = bool(excel.WORKBOOK.search(outer))
        if not (is_workbook or archives.ARCHIVE.search(outer)):
            continue
        files = [file for file in _listed(outer) if file.path == outer]
        inside = [member for file in files for member in (excel.sheets if is_workbook else archives.members)(file)]
        if exact := [dataclasses.replace(member, name="") for member in inside if member.name == inner]:
            return _unpacked(exact, Counter(), with_archives=False)
        below = [member for member in inside if member.name.startswith(f"{inner}/")]
        if below:
            renamed = [dataclasses.replace(member, name=member.name.removeprefix(f"{inner}/")) for member in below]
            return _unpacked(data_among(renamed, pattern), Counter(), with_archives=False)
        if inside:
            raise UserError(f"{outer} has no {inner}. It holds: {', '.join(member.name for member in inside[:10])}.")
    return []
