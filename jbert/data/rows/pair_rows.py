"""Rows for an encoder-decoder: sources and their targets side by side, each pair with its segment id.

Some rows can rebuild each target from a noisy copy of itself, as in Lample et al. (2018).
If German only ever goes into English, a model learns that and overlooks its language token. Here the token decides.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from jbert.data.hashing import chance, random_bits, shuffled
from jbert.tokenizer.vocabulary import Frame
from jbert.types import TARGET, TEXT, Batch, Tokens

TERM = "seq2seq"

Ids = Sequence[int] | np.ndarray
PairRow = Sequence[tuple[Ids, Ids]]

_DROPPED, _FARTHEST_MOVE = 0.3, 3


def pair_batch(rows: Sequence[PairRow], lengths: tuple[int, int], start_id: int) -> Batch:
    source, target = (Tokens(*np.zeros((4, len(rows), length), np.int32)) for length in lengths)
    for row, pairs in enumerate(rows):
        for side, tokens in enumerate((source, target)):
            start = 0
            for number, pair in enumerate(pairs, 1):
                span = slice(start, start := start + len(pair[side]))
                ids, _, positions, segment_ids = (np.asarray(array)[row, span] for array in tokens)
                ids[:], positions[:], segment_ids[:] = pair[side], np.arange(len(ids)), number
    read = np.where(target.positions == 0, start_id, np.roll(target.ids, 1, axis=1))
    weights = (target.segment_ids > 0).astype(np.float32)
    return Batch({TEXT: source, TARGET: target._replace(ids=read)}, {}, {TERM: target.ids}, {TERM: weights})


class PairRows:
    """Packed rows as an endless, numbered series. Each epoch visits them all, in a new order."""

    def __init__(
        self,
        row: Callable[[int], PairRow],
        count: int,
        lengths: tuple[int, int],
        start_id: int,
        seed: Sequence[int],
        change: Callable[[PairRow, np.ndarray], PairRow] = lambda row, key: row,
    ) -> None:
        """`change` gets each row as it is drawn, with fresh random bits."""
        self._row, self._count, self._lengths, self._start_id = row, count, lengths, start_id
        self._key, self._change = random_bits(*seed), change

    def __call__(self, rows: np.ndarray) -> Batch:
        epoch, turn = np.divmod(rows, self._count)
        numbers = shuffled(turn, self._count, random_bits(self._key, epoch)).tolist()
        keys = random_bits(self._key, -1, rows)[:, None]
        return pair_batch(list(map(self._change, map(self._row, numbers), keys)), self._lengths, self._start_id)


@dataclasses.dataclass(frozen=True)
class Reconstruction:
    """A change to a share of the rows, which replaces each source with a noisy copy of its target."""

    share: float
    prefix: list[int]  # the ids that open every source
    frame: Frame

    def __call__(self, row: PairRow, key: np.ndarray) -> PairRow:
        if not chance(key, self.share):
            return row
        return [(self._noisy(*pair, random_bits(key, number)), pair[1]) for number, pair in enumerate(row)]

    def _noisy(self, source: Ids, target: Ids, key: np.ndarray) -> list[int]:
        """Return a noisy copy of the target that is no longer than the source, so that the row still fits."""
        before, after = self.frame.before, self.frame.after
        ids = np.asarray(target)[len(before) : len(target) - len(after)]
        places = np.arange(len(ids))
        drop, move = (random_bits(key, draw, places) / 2**64 for draw in range(2))
        count = min(max(round((1 - _DROPPED) * len(ids)), 1), self.frame.room(len(source)) - len(self.prefix))
        kept = np.argsort(drop)[:count]
        return [*before, *self.prefix, *ids[kept[np.argsort(kept + (_FARTHEST_MOVE + 1) * move[kept])]], *after]
