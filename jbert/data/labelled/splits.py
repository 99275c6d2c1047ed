"""Read the training and the held-out examples of a fine-tuning run."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jbert.config import DataConfig, FieldConfig
from jbert.data.labelled.columns import Inputs
from jbert.data.labelled.source import Examples
from jbert.data.sources.file import SourceFile
from jbert.data.sources.find import find_files
from jbert.data.sources.splits import find_splits
from jbert.errors import UserError

log = logging.getLogger(__name__)

Read = Callable[[Sequence[SourceFile], FieldConfig, bool, Inputs | None], Examples[Any]]  # a task's reader

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 2000
_INPUT_FIELDS = ("text", "pair", "question", "context", "choices", "words")


class Splits(NamedTuple):
    """The examples of a fine-tuning run."""

    train: list[Any]
    held_out: dict[str, list[Any]]  # the first picks the best checkpoint
    given_for_training: list[Any]  # includes those that were then held out, which may have rare labels
    inputs: Inputs


def read_examples(
    read: Read, files: Sequence[SourceFile], config: FieldConfig, trained: Inputs | None = None
) -> tuple[list[Any], Inputs]:
    stream = read(files, config, True, trained)
    if not (examples := list(stream)):
        raise UserError(f"{files[0].path} has no examples. Pass a file with a text and its label in each record.")
    return examples, stream.inputs


def read_splits(read: Read, config: DataConfig) -> Splits:
    files = find_splits(config.train, config.eval, find_files)
    examples, inputs = read_examples(read, files.train, config)
    held_out = {name: read_examples(read, split, config, inputs)[0] for name, split in files.held_out.items()}
    return Splits(*with_held_out(examples, held_out), examples, inputs)


def with_held_out(examples: list[Any], held_out: dict[str, list[Any]]) -> tuple[list[Any], dict[str, list[Any]]]:
    """Return the examples to train on and the held-out sets.

    If there are sets, warn where they overlap the training examples. Otherwise split one off, and keep examples
    with the same text or context on the same side.
    """
    for name, held_out_examples in held_out.items():
        _warn_of_overlap(examples, held_out_examples, name)
    if held_out:
        return examples, held_out
    hashes = list(map(_text_hash, examples))
    if len(set(hashes)) < 2:
        raise UserError("All the examples have one text, so none can be held out. Pass --config.data.eval=FILE.")
    threshold = sorted(hashes)[min(int(_HELD_OUT_SHARE * len(hashes)), _MOST_HELD_OUT)]
    threshold = min(threshold, sorted(set(hashes))[-2])
    train = [example for example, digest in zip(examples, hashes, strict=True) if digest > threshold]
    split_off = [example for example, digest in zip(examples, hashes, strict=True) if digest <= threshold]
    log.info(f"No data.eval is set, so {len(split_off):,} of the {len(examples):,} examples are held out.")
    return train, {"held_out": split_off}


def _text_hash(example: Any) -> bytes:
    text = next(str(getattr(example, name)) for name in ("context", "text", "words") if hasattr(example, name))
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()


def _warn_of_overlap(train: Iterable[Any], held_out: Sequence[Any], name: str) -> None:
    def inputs(example: Any) -> tuple[Any, ...]:
        return tuple(getattr(example, field, None) for field in _INPUT_FIELDS)

    seen = set(map(inputs, train))
    if shared := [example for example in held_out if inputs(example) in seen]:
        log.warning(
            f"{len(shared):,} of the {len(held_out):,} held-out examples of {name} are also in the training data, "
            f"which flatters the scores. The first is {shared[0].place}."
        )
