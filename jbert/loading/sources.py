"""What a user's MODEL is: a work directory, a Hugging Face folder or a hub name."""

import os

from jbert.errors import UserError
from jbert.loading.huggingface import from_hugging_face
from jbert.loading.weights import Weights
from jbert.storage import hub
from jbert.storage.files import local_copy, read_json, to_path


def load_weights(source: str | os.PathLike[str], step: int | None = None, part: str | None = None) -> Weights:
    name, path = os.fspath(source), to_path(source)
    if (path / "run.json").is_file():
        from jbert.loading.workdir import from_workdir  # Orbax takes seconds to import

        return from_workdir(path, step, part)
    for flag, choice in {"step": step, "part": part}.items():
        if choice is not None:
            raise UserError(f"{name} is not a work directory, so it has no {flag}s to choose from. Leave out --{flag}.")
    if path.is_dir():
        find, where = (
            hub.in_folder(local_copy(path, subfolders=False)),
            "has no config.json, and is not a work directory",
        )
    elif hub.is_hub_name(name) and not path.exists():
        find, where = hub.on_hub(name), "is neither a folder nor on the Hugging Face hub, or the hub cannot be reached"
    else:
        find, where = lambda _: None, "is not a folder"
    if not (settings := find("config.json")):
        raise UserError(f"{name} {where}. Pass a work directory, a Hugging Face folder or a hub name.")
    return from_hugging_face(name, read_json(settings), find)
