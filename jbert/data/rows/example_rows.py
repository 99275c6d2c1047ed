"""Batches of so many labelled examples, packed into rows of one fixed shape.

Which examples make up a step depends on the data and the seed alone. They are drawn at random but evenly by length,
so that every step has about as many tokens, and one shape holds them all with little padding.
"""

import math
from collections.abc import Sequence

import numpy as np

from jbert.data.rows.hashing import random_bits
from jbert.data.rows.sequences import SequenceGroup, Shape, pack_rows, size_of, to_batch
from jbert.types import Batch

_POOL = 16  # steps whose examples are balanced against each other
_GROUPINGS = 8  # later epochs visit the batches of earlier ones, in a new order
_STEPS_TO_TRY = 64  # when a row length is chosen


class ExampleRows:
    """The packed rows of each step of a fine-tuning run."""

    def __init__(self, groups: Sequence[SequenceGroup], head: str, batch_size: int, steps: int, seed: int) -> None:
        self._groups, self._head, self._seed = groups, head, seed
        self._sizes = [size_of(group) for group in groups]
        self._steps_per_epoch = steps_per_epoch(len(groups), batch_size)
        self._groupings = [self._group(epoch) for epoch in range(min(-(-steps // self._steps_per_epoch), _GROUPINGS))]
        self.shape = Shape(0, 0, 0)

    def lay_out(self, row_multiple: int, length_multiple: int, attention_cost: float) -> Shape:
        """Fix the cheapest shape. `attention_cost` is what one more position in a row adds to a token's cost."""
        shortest = -(-max(tokens for tokens, _ in self._sizes) // length_multiple) * length_multiple
        batches = [batch for grouping in self._groupings for batch in grouping]

        def shape_for(length: int, batches: Sequence[np.ndarray]) -> Shape:
            layouts = [self._pack(batch, length) for batch in batches]
            slots = max(sum(self._sizes[group][1] for group in row) for rows in layouts for row in rows)
            return Shape(-(-max(map(len, layouts)) // row_multiple) * row_multiple, length, slots)

        def cost(length: int) -> float:
            return shape_for(length, batches[:_STEPS_TO_TRY]).rows * length * (1 + attention_cost * length)

        self.shape = shape_for(min(range(shortest, 2 * shortest + 1, length_multiple), key=cost), batches)
        return self.shape

    def groups_of(self, step: int) -> np.ndarray:
        epoch, turn = divmod(step, self._steps_per_epoch)
        order = np.argsort(random_bits(self._seed, epoch, -1, np.arange(self._steps_per_epoch)))
        return self._groupings[epoch % _GROUPINGS][order[turn]]

    def __call__(self, rows: np.ndarray) -> Batch:
        """Some rows of one step."""
        layout = self._pack(self.groups_of(int(rows[0]) // self.shape.rows), self.shape.length)
        wanted = [layout[row] if row < len(layout) else [] for row in rows % self.shape.rows]
        sequences = [[tokens for group in row for tokens in self._groups[group]] for row in wanted]
        values = self._groups[0][0].targets.shape[1]
        return to_batch(sequences, self.shape._replace(rows=len(rows)), self._head, values)

    def _pack(self, batch: np.ndarray, length: int) -> list[list[int]]:
        groups = batch.tolist()
        return [
            [groups[index] for index in row]
            for row in pack_rows([self._sizes[group] for group in groups], length, length)
        ]

    def _group(self, epoch: int) -> list[np.ndarray]:
        order = np.argsort(random_bits(self._seed, epoch, np.arange(len(self._groups))))
        lengths, plain = np.array(self._sizes)[:, 0], np.array_split(order, self._steps_per_epoch)
        batches = []
        for first in range(0, len(plain), _POOL):
            steps = len(pool := plain[first : first + _POOL])
            groups = np.concatenate(pool)
            groups = groups[np.argsort(-lengths[groups], kind="stable")]
            turn, step = np.divmod(np.arange(len(groups)), steps)
            step = np.where(turn % 2, steps - 1 - step, step)  # to the steps in order, and then in reverse
            batches += [groups[step == number] for number in range(steps)]
        return batches


def steps_per_epoch(groups: int, batch_size: int) -> int:
    return math.ceil(groups / batch_size)
