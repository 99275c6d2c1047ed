"""Find the training and the held-out examples of a fine-tuning run."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from jbert.config import DataConfig, FieldConfig
from jbert.data.sources.file import SourceFile
from jbert.data.sources.find import TFDS_PREFIX, find_files
from jbert.errors import UserError

log = logging.getLogger(__name__)

Read = Callable[[Sequence[SourceFile], FieldConfig, bool], Iterable[Any]]  # a task's reader

_ROLES = {"train": {"train", "training"}, "dev": {"dev", "val", "valid", "validation", "eval", "heldout", "testa"}}
# GLUE's folders also hold the raw corpora, dev sets and all, and a list of ids.
_GLUE_EXTRAS = re.compile(r"/original/((raw|tokenized)/)?[^/]+$|/msr_paraphrase_[^/]+$|/dev_ids\.tsv$")
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 2000


class Splits(NamedTuple):
    """The examples of a fine-tuning run."""

    train: list[Any]
    held_out: dict[str, list[Any]]  # the first picks the best checkpoint
    given_for_training: list[Any]  # with those that were held out of them, whose labels may be rare


def read_examples(read: Read, files: Sequence[SourceFile], config: FieldConfig) -> list[Any]:
    examples = list(read(files, config, True))
    if not examples:
        raise UserError(f"{files[0].path} has no examples. Pass a file with a text and its label in each record.")
    return examples


def read_splits(read: Read, config: DataConfig) -> Splits:
    """In a folder that is laid out as benchmarks are, only the files named `train` are trained on."""
    found = find_files(config.train)
    train = [file for file in found if not file.in_folder or _has_role(file, "train")]
    is_laid_out = any(file.in_folder for file in train)
    groups = [(path, find_files([path])) for path in config.eval]
    if is_laid_out and not groups:
        groups = [(file.path, [file]) for file in found if file not in train and _has_role(file, "dev")]
    if is_laid_out and len(train) < len(found):
        log.info(f"Training on {', '.join(PurePosixPath(file.path).name for file in train[:5])}, as their names say.")
    examples = read_examples(read, train if is_laid_out else found, config)
    held_out: dict[str, list[Any]] = {}
    for path, files in groups:
        name = _name(path)
        held_out[f"{name}_{len(held_out) + 1}" if name in held_out else name] = read_examples(read, files, config)
    return Splits(examples, held_out, examples) if held_out else _split(examples)


def _has_role(file: SourceFile, role: str) -> bool:
    words = re.findall("[a-z]+", PurePosixPath(file.path).name.lower())
    return not _ROLES[role].isdisjoint(words) and not _GLUE_EXTRAS.search(file.path)


def _name(path: str) -> str:
    last = path.rpartition("@")[2] if path.startswith(TFDS_PREFIX) else PurePosixPath(path).name
    return re.sub(r"\W+", "_", re.sub(r"(\.(tsv|csv|jsonl?|parquet|txt|conllu?|gz))+$", "", last)).strip("_")


def _split(examples: list[Any]) -> Splits:
    """Examples with the same text, or the same context, stay on one side."""

    def text(example: Any) -> str:
        return next(str(getattr(example, name)) for name in ("context", "text", "words") if hasattr(example, name))

    hashes = [hashlib.blake2b(text(example).encode(errors="replace"), digest_size=8).digest() for example in examples]
    if len(set(hashes)) < 2:
        raise UserError("All the examples have one text, so none can be held out. Pass --config.data.eval=FILE.")
    last = sorted(hashes)[min(int(_HELD_OUT_SHARE * len(hashes)), _MOST_HELD_OUT)]
    last = min(last, sorted(set(hashes))[-2])
    sides = [
        [each for each, own in zip(examples, hashes, strict=True) if (own <= last) == out] for out in (False, True)
    ]
    log.info(f"No data.eval is set, so {len(sides[1]):,} of the {len(examples):,} examples are held out.")
    return Splits(sides[0], {"held_out": sides[1]}, examples)
