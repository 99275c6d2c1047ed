"""Writing files so that a reader finds them whole or not at all."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jbert.errors import UserError

PARTIAL_SUFFIX = ".partial"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jbert"
    return Path(os.environ.get("JBERT_CACHE") or default).expanduser()


def local_path(path: str, flag: str) -> Path:
    if "://" in path:
        raise UserError(f"{flag} must be a local or mounted folder, and {path} is not. Mount it, or pass another.")
    return Path(path).expanduser()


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
    partial = _partial_name(path)
    try:
        with partial.open("wb") as file:
            file.write(content)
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
    """Yield a scratch folder whose content appears as `folder` only if the block succeeds."""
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
