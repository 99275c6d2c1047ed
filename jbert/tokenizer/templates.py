"""Where a sequence has its special tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import tokenizers


class Frame(NamedTuple):
    """The special tokens round a text, or a pair of texts."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    last_type: int | None = None  # XLNet's closing [CLS] has a type of its own

    def room(self, length: int, is_pair: bool = False) -> int:
        """For text, in a sequence of this length."""
        return length - len(self.before) - len(self.after) - is_pair * len(self.between)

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
    """Take from the end of the longer, as BERT does."""
    if second is None:
        return first[:room], None
    kept = min(len(first), max(room - len(second), (room + 1) // 2))
    return first[:kept], second[: room - kept]
