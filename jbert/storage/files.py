"""Writing files, here or in a bucket, so that a reader finds them whole or not at all."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from jbert.errors import UserError
from jbert.storage import buckets
from jbert.storage.buckets import is_remote

PARTIAL_SUFFIX = ".partial"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jbert"
    return Path(os.environ.get("JBERT_CACHE") or default).expanduser()


def to_path(path: str | os.PathLike[str]) -> Path:
    """A local path, or one on gs://."""
    path = os.fspath(path)
    if path.startswith("gs:/") and not is_remote(path):
        raise UserError(f"{path} has lost a slash, as a URL does in a pathlib.Path. Pass it as text, with gs://.")
    return buckets.bucket_path(path) if is_remote(path) else Path(path).expanduser()


def files_in(folder: Path) -> list[str]:
    """The relative name of every file under a folder."""
    if is_remote(folder):
        return sorted(buckets.objects_in(folder))
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def local_copy(folder: Path, subfolders: bool = True) -> Path:
    """The folder itself, or if it is in a bucket, a copy that is cached for as long as its content stays the same."""
    if not is_remote(folder):
        return folder
    objects = {name: entry for name, entry in buckets.objects_in(folder).items() if subfolders or "/" not in name}
    contents = sorted((name, entry["size"], entry.get("crc32c")) for name, entry in objects.items())
    copy = cache_folder() / "copies" / hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:24]
    copy.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(copy.with_suffix(".lock")):
        missing = [name for name in objects if not (copy / name).is_file()]
        needed, free = sum(int(objects[name]["size"]) for name in missing), shutil.disk_usage(copy).free
        if needed > free:
            raise UserError(
                f"A copy of {folder} needs {needed / 1e9:,.1f} GB, and {copy} has {free / 1e9:,.1f}. "
                "Set JBERT_CACHE to a larger disk, or mount the bucket and pass the mounted folder."
            )
        buckets.download(folder, copy, missing)
    return copy


def remove_folder(folder: Path) -> None:
    if is_remote(folder):
        buckets.remove(folder, files_in(folder))
    elif folder.exists():
        shutil.rmtree(folder)


def is_vacant(folder: Path) -> bool:
    """Whether `folder` can be filled without harming anything. Hidden files, our locks among them, don't count."""
    if not folder.exists():
        return True
    return folder.is_dir() and all(entry.name.startswith(".") for entry in folder.iterdir())


def require_vacant(folder: Path, flag: str) -> None:
    if not is_vacant(folder):
        raise UserError(f"{folder} already exists and is not empty. Pass another {flag}, or remove it.")


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


def write_bytes(path: Path, content: bytes) -> None:
    if is_remote(path):
        buckets.file_system(path).pipe_file(str(path), content)  # an object appears whole
        return
    with new_file(path) as file:
        file.write(content)


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a local file whose content appears as `path` only if the block succeeds."""
    if is_remote(path):
        with tempfile.TemporaryDirectory() as scratch:
            with Path(scratch, path.name).open("wb") as file:
                yield file
            buckets.upload(Path(scratch), path.parent, [path.name])
        return
    partial = _partial_name(path)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None


def read_versioned(path: Path, newest_format: int) -> dict[str, Any]:
    """Read a manifest, unless a later release wrote it."""
    manifest = read_json(path)
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise UserError(f"{path} was not written by jbert. Pass another folder.")
    if manifest["format"] > newest_format:
        raise UserError(
            f"{path} has format {manifest['format']}, and this jbert reads up to {newest_format}. Upgrade jbert."
        )
    return manifest


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a local scratch folder whose content appears as `folder` only if the block succeeds."""
    if is_remote(folder):
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
            _publish(Path(scratch), folder)
        return
    partial = _partial_name(folder.resolve())
    partial.mkdir(parents=True)
    try:
        yield partial
        if folder.exists():
            for entry in partial.iterdir():
                shutil.move(entry, folder / entry.name)
        else:
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _publish(scratch: Path, folder: Path) -> None:
    """A bucket cannot rename a folder, so the JSON files that readers start from go last."""
    names = files_in(scratch)
    try:
        for is_json in (False, True):
            buckets.upload(scratch, folder, [name for name in names if name.endswith(".json") == is_json])
    except BaseException:
        buckets.remove(folder, set(names).intersection(files_in(folder)))
        raise
