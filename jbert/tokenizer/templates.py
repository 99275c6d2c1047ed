"""The layout of a sequence: where it has its special tokens, and how it is cut and padded."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tokenizers


class Frame(NamedTuple):
    """The special tokens round a text, or a pair of texts."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    last_type: int | None = None  # XLNet's closing [CLS] has a type of its own

    def room(self, length: int, is_pair: bool = False) -> int:
        """Return how many tokens of text fit in a sequence of this length."""
        return length - len(self.before) - len(self.after) - is_pair * len(self.between)

    def lay_out(self, first: Sequence[int], second: Sequence[int] | None) -> tuple[list[int], int]:
        """Return the ids with their special tokens, and where the second text starts, or else the length."""
        opening = [*self.before, *first, *(self.after if second is None else self.between)]
        return opening if second is None else [*opening, *second, *self.after], len(opening)

    def padded(
        self, rows: Sequence[tuple[list[int], list[int] | None]], length: int | None, pad_id: int
    ) -> dict[str, np.ndarray]:
        """Return a model's inputs with one text or pair in each row, padded to `length` or else to the longest."""
        sequences = [self.lay_out(first, second) for first, second in rows]
        shape = len(rows), length or max((len(sequence) for sequence, _ in sequences), default=0)
        ids, mask, types = np.full(shape, pad_id, np.int32), np.zeros(shape, np.int32), np.zeros(shape, np.int32)
        for row, (sequence, second_start) in enumerate(sequences):
            end = len(sequence)
            ids[row, :end], mask[row, :end], types[row, second_start:end] = sequence, 1, 1
            if self.last_type:
                types[row, end - 1] = self.last_type
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}

    def processor(self, pieces: Sequence[str]) -> tokenizers.processors.TemplateProcessing:
        def spelt(ids: Sequence[int], kind: int) -> list[str]:
            return [f"{pieces[index]}:{kind}" for index in ids]

        def closing(kind: int) -> list[str]:
            return spelt(self.after[:-1], kind) + spelt(self.after[-1:], self.last_type or kind)

        return tokenizers.processors.TemplateProcessing(
            single=[*spelt(self.before, 0), "$A", *closing(0)],
            pair=[*spelt(self.before, 0), "$A", *spelt(self.between, 0), "$B:1", *closing(1)],
            special_tokens=[(pieces[index], index) for index in sorted({*self.before, *self.between, *self.after})],
        )


def cut_to_fit(first: list[int], second: list[int] | None, room: int) -> tuple[list[int], list[int] | None]:
    """Cut a text or a pair to `room` tokens, from the end of the longer text, as BERT does."""
    if second is None:
        return first[:room], None
    kept = min(len(first), max(room - len(second), (room + 1) // 2))
    return first[:kept], second[: room - kept]
