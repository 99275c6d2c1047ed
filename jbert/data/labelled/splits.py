"""Find the training and the held-out examples of a fine-tuning run."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from jbert.config import DataConfig, FieldConfig
from jbert.data.labelled.columns import Inputs
from jbert.data.labelled.source import Examples
from jbert.data.sources.bookkeeping import without_descriptions
from jbert.data.sources.file import SourceFile
from jbert.data.sources.find import TFDS_PREFIX, find_files
from jbert.data.sources.splits import held_out_sets, listed, log_choice, roles_of, split_path
from jbert.errors import UserError

log = logging.getLogger(__name__)

Read = Callable[[Sequence[SourceFile], FieldConfig, bool, Inputs | None], Examples[Any]]  # a task's reader
Group = tuple[str, list[SourceFile]]  # one held-out set: a path that names it, and its files

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 2000
_INPUT_FIELDS = ("text", "pair", "question", "context", "choices", "words")


class Splits(NamedTuple):
    """The examples of a fine-tuning run."""

    train: list[Any]
    held_out: dict[str, list[Any]]  # the first picks the best checkpoint
    given_for_training: list[Any]  # with those that were held out of them, whose labels may be rare
    inputs: Inputs


def read_examples(
    read: Read, files: Sequence[SourceFile], config: FieldConfig, trained: Inputs | None = None
) -> tuple[list[Any], Inputs]:
    stream = read(files, config, True, trained)
    if not (examples := list(stream)):
        raise UserError(f"{files[0].path} has no examples. Pass a file with a text and its label in each record.")
    return examples, stream.inputs


def one_split(files: Sequence[SourceFile]) -> list[SourceFile]:
    """The files to score a model on, which must not mix splits."""
    files = without_descriptions(files)
    if len(splits := [own for own in roles_of(files)[:3] if own]) > 1:
        raise UserError(
            f"The data holds several splits: {listed([own[0] for own in splits])}. "
            f"Pass the one to score, such as {split_path(splits[-1][0])}."
        )
    return files


def read_splits(read: Read, config: DataConfig) -> Splits:
    """In a folder that is laid out in splits, only those named `train` are trained on, and `test` is never read."""
    train, groups = choose_files(config)
    examples, inputs = read_examples(read, train, config)
    held_out: dict[str, list[Any]] = {}
    for path, files in groups:
        name = f"{set_name(path)}_{len(held_out) + 1}" if set_name(path) in held_out else set_name(path)
        held_out[name], _ = read_examples(read, files, config, inputs)
        warn_of_overlap(examples, held_out[name], path)
    if held_out:
        return Splits(examples, held_out, examples, inputs)
    kept, spared = hold_out(examples)
    return Splits(kept, {"held_out": spared}, examples, inputs)


def choose_files(config: DataConfig) -> tuple[list[SourceFile], list[Group]]:
    found = without_descriptions(find_files(config.train))
    roles = roles_of(found)
    if roles.dev and not (roles.train or roles.other):
        log.warning(f"data.train has no training split, so {listed(roles.dev)} is trained on.")
        roles = roles._replace(train=roles.dev, dev=[])
    wanted = set(roles.train or roles.other)
    train = [file for file in found if not file.in_folder or file in wanted]
    if not train:
        raise UserError(
            f"data.train holds only a test split: {listed(found)}. To train on such a file, name it by itself."
        )
    log_choice(train, sorted(set(found) - set(train), key=lambda file: file.path))
    groups = [(path, held_out_among(find_files([path]), path)) for path in config.eval]
    return train, groups or list(held_out_sets(roles).items())


def held_out_among(files: Sequence[SourceFile], path: str) -> list[SourceFile]:
    files = without_descriptions(files)
    roles = roles_of(files)
    if roles.dev and (roles.train or roles.test):
        log.info(f"Of {path}, holding out {listed(roles.dev)}, as the names say.")
        return roles.dev
    return one_split(files)


def warn_of_overlap(train: Iterable[Any], held_out: Sequence[Any], path: str) -> None:
    def inputs(example: Any) -> tuple[Any, ...]:
        return tuple(getattr(example, name, None) for name in _INPUT_FIELDS)

    seen = set(map(inputs, train))
    if shared := [example for example in held_out if inputs(example) in seen]:
        log.warning(
            f"{len(shared):,} of the {len(held_out):,} held-out examples of {path} are also in the training data, "
            f"which flatters the scores. The first is {shared[0].place}."
        )


def set_name(path: str) -> str:
    last = path.rpartition("@")[2] if path.startswith(TFDS_PREFIX) else PurePosixPath(path).name
    return re.sub(r"\W+", "_", re.sub(r"(\.(tsv|csv|jsonl?|parquet|txt|conllu?|gz))+$", "", last)).strip("_")


def hold_out(examples: list[Any]) -> tuple[list[Any], list[Any]]:
    """Those to train on, and a few others. Examples with the same text, or the same context, stay on one side."""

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
    return sides[0], sides[1]
