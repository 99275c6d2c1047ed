"""Examples as the model will see them, for a run to print before it compiles."""

import itertools
from collections.abc import Sequence

import numpy as np

from jbert.tokenizer import Tokenizer

SHOWN_EXAMPLES = 2

_HEAD, _TAIL = 24, 6  # tokens that are shown of a longer text


def shown_among(count: int) -> list[int]:
    """Return the numbers of the examples to show. They are far apart, since files are often sorted by label."""
    return list(dict.fromkeys(number * (count - 1) // (SHOWN_EXAMPLES - 1) for number in range(SHOWN_EXAMPLES)))


def show_tokens(tokenizer: Tokenizer, ids: Sequence[int] | np.ndarray, marks: dict[int, str] | None = None) -> str:
    """Return the pieces, with each text of a pair shortened. `marks` holds text to add after some positions."""
    tokens = [tokenizer.pieces[index] + (marks or {}).get(position, "") for position, index in enumerate(ids)]
    shown: list[str] = []
    for _, group in itertools.groupby(zip(ids, tokens, strict=True), lambda pair: pair[0] == tokenizer.special.sep):
        run = [token for _, token in group]
        left_out = len(run) - _HEAD - _TAIL
        shown += [*run[:_HEAD], f"(… {left_out:,} more …)", *run[-_TAIL:]] if left_out > 2 else run
    return " ".join(shown)


def printable(text: str) -> str:
    """Escape control characters, so that the user's text cannot steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
