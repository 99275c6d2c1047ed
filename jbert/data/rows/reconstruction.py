"""Rows in which each target is rebuilt from a noisy copy of itself, as in Lample et al. (2018).

If German only ever goes into English, a model learns that and overlooks its language token. Here the token decides.
"""

import dataclasses

import numpy as np

from jbert.data.hashing import chance, random_bits
from jbert.data.rows.pair_rows import Ids, PairRow
from jbert.tokenizer.templates import Frame

_DROPPED, _FARTHEST_MOVE = 0.3, 3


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
