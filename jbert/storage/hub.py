"""Find a model's files, in a folder or on the Hugging Face hub."""

import re
from collections.abc import Callable
from pathlib import Path

Finder = Callable[[str], Path | None]  # a file's path, from its name

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_hub_name(source: str) -> bool:
    return bool(_HUB_NAME.fullmatch(source))


def in_folder(folder: Path) -> Finder:
    return lambda name: folder / name if (folder / name).is_file() else None


def on_hub(repository: str) -> Finder:
    import huggingface_hub

    def find(name: str) -> Path | None:
        try:
            return Path(huggingface_hub.hf_hub_download(repository, name))
        except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError):
            return None

    return find
