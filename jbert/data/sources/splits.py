"""Which of a folder's files are for training, validation and testing, as their names say."""

import logging
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from jbert.data.sources.bookkeeping import without_descriptions
from jbert.data.sources.file import SourceFile

log = logging.getLogger(__name__)

_SPELLINGS = {
    "train": ("training", "train"),
    "dev": ("development", "validation", "valid", "val", "dev", "evaluation", "eval", "heldout", "holdout", "testa"),
    "test": ("testing", "testb", "test"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_ROLE_WORD = re.compile(rf"({'|'.join(_ROLES)})(set|data|dataset|split|file)?")
_SHARD = re.compile(r"[-_]\d+-of-\d+(-[0-9a-f]+)?")
_NEGATIONS = {"without", "no", "non", "not", "minus", "except", "excl", "excluding"}
# GLUE's folders also hold the raw corpora, dev sets and all, and a list of ids.
_GLUE_EXTRAS = re.compile(r"/original/((raw|tokenized)/)?[^/]+$|/msr_paraphrase_[^/]+$|/dev_ids\.tsv$")


class Roles(NamedTuple):
    """A folder's files by their split."""

    train: list[SourceFile]
    dev: list[SourceFile]
    test: list[SourceFile]
    other: list[SourceFile]  # that the user named, or whose names do not say


def roles_of(files: Sequence[SourceFile]) -> Roles:
    """The outermost part of a path that names a split decides."""
    names = {file.name.lower() for file in files}
    found = [set() if _GLUE_EXTRAS.search(file.path) else _roles(file.name, names) for file in files]
    if _is_folder_for_each_class(files):
        found = [_roles(str(PurePosixPath(file.name).parent), set()) for file in files]
        folders = {PurePosixPath(file.name).parent for file in files} - {PurePosixPath()}
        splits = {role for own in folders for role in _roles(own.name, set())}
        if len(folders) > 1 and all(len(own.parts) == 1 for own in folders) and splits == {"train"}:
            # These are classes, one of which is called "train".
            found = [set() for _ in files]
    has_plain_train = {"train"} in found
    roles = Roles([], [], [], [])
    for file, own in zip(files, found, strict=True):
        if own == {"train", "dev"} and not has_plain_train:
            own = {"train"}
        getattr(roles, min(own) if len(own) == 1 else "other").append(file)
    # Beside `dev`, a file such as `scores_for_dev` is something else.
    if plain := [file for file in roles.dev if _is_named_like(file, roles.train)]:
        return roles._replace(dev=plain, other=roles.other + sorted(set(roles.dev) - set(plain), key=files.index))
    return roles


def _is_named_like(file: SourceFile, train: Sequence[SourceFile]) -> bool:
    """Whether all that comes before the split's name also opens a training file's."""
    opening = _ROLE_WORD.split(file.name.lower(), maxsplit=1)[0]
    return any(own.name.lower().startswith(opening) for own in train)


def training_text(files: Sequence[SourceFile]) -> tuple[list[SourceFile], list[SourceFile]]:
    """A corpus's files to train on and to hold out. A title may hold any word, so every file must name a split."""
    roles = roles_of(files)
    if not (roles.train and (roles.dev or roles.test)):
        return list(files), []
    if any(file.in_folder for file in without_descriptions(roles.other)):
        log.warning(
            f"{(roles.dev + roles.test)[0].path} is named as a held-out split, and is trained on with the rest of its "
            "folder. To leave it out, name the files to train on."
        )
        return list(files), []
    train = set(roles.train)
    log_choice(roles.train, roles.dev + roles.test)
    return [file for file in files if not file.in_folder or file in train], roles.dev


def held_out_sets(roles: Roles) -> dict[str, list[SourceFile]]:
    """The validation files by their set: a split's folder and a file's shards are one set each."""
    sets: dict[str, list[SourceFile]] = {}
    for file in roles.dev:
        sets.setdefault(_SHARD.sub("", split_path(file)), []).append(file)
    return sets


def split_path(file: SourceFile) -> str:
    """The path of the folder that names the file's split, or else the file's own."""
    parts = PurePosixPath(file.name).parts
    depth = next((depth for depth, part in enumerate(parts, 1) if _roles(part, set())), len(parts))
    return file.path.removesuffix("".join(f"/{part}" for part in parts[depth:]))


def log_choice(train: Sequence[SourceFile], others: Sequence[SourceFile]) -> None:
    if others:
        log.info(f"As the names say, training on {listed(train)}, and not on {listed(others)}.")


def listed(files: Sequence[SourceFile]) -> str:
    more = f" and {len(files) - 3:,} more" if len(files) > 3 else ""
    return ", ".join(file.name or file.path for file in files[:3]) + more


def _roles(name: str, names: set[str]) -> set[str]:
    for part in PurePosixPath(name).parts:
        words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", part)]
        words = re.sub(r"\b(held|hold) out\b", "heldout", " ".join(words)).split()
        if not _NEGATIONS.isdisjoint(words[1:] if words[:1] == ["no"] else words):  # "no" also stands for Norwegian
            words = words[: max(n for n, word in enumerate(words) if word in _NEGATIONS)]
        if roles := {_ROLES[match[1]] for word in words if (match := _ROLE_WORD.fullmatch(word))}:
            return roles
    return _roles_by_sibling(name.lower(), names)


def _roles_by_sibling(name: str, names: set[str]) -> set[str]:
    """`imdbtrain.csv` names a split if there is also an `imdbtest.csv`. `constraints.csv` does not."""
    for spelling, role in _ROLES.items():
        if spelling in name and any(
            name.replace(spelling, other) in names for other, other_role in _ROLES.items() if other_role != role
        ):
            return {role}
    return set()


def _is_folder_for_each_class(files: Sequence[SourceFile]) -> bool:
    """There, a file's own name is a title, which may hold any word."""
    texts = [file for file in files if "/" in file.name and PurePosixPath(file.name).suffix.lower() in ("", ".txt")]
    titled = sum(bool(_roles(PurePosixPath(file.name).name, set())) for file in texts)
    return 2 * len(texts) > len(files) and 4 * titled < len(texts)
