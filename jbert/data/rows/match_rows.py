"""Rows for contrastive training. A step's texts are packed like any others, and its targets say which go together.

Each row also carries a share of the step's examples, whose texts may lie in any rows:

- `slots`, [B, examples, texts]: where the query, its document and its negatives are among the step's B x T, or -1;
- `keys`, [B, examples, texts, _]: numbers of which two copies of a text have one in common;
- `known`, [B, examples, documents]: which of the step's documents the data says match the query;
- or for scored pairs, `scores`, [B, examples].
"""

from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from jbert.data.rows.example_rows import ExampleRows
from jbert.types import Batch

TERM = "embed"


class Relations(NamedTuple):
    """What is known of one example's texts."""

    keys: Sequence[int]  # of the query, its document and its negatives
    positives: Set[int]  # the keys of all that matches the query, anywhere in the data
    score: float


class MatchRows:
    """The rows of each step, with the targets that the module's docstring lists."""

    def __init__(self, rows: ExampleRows, relations: Sequence[Relations], batch_size: int, is_scored: bool) -> None:
        self._rows, self._relations, self._is_scored = rows, relations, is_scored
        self._per_row = -(-min(batch_size, len(relations)) // rows.shape.rows)
        self._width = max(len(example.keys) for example in relations)

    def __call__(self, rows: np.ndarray) -> Batch:
        shape = self._rows.shape
        groups = self._rows.groups_of(int(rows[0]) // shape.rows)
        layout, examples = self._rows.pack(groups, shape.length), [self._relations[group] for group in groups]
        slot_of = {
            unit: row * shape.slots + slot for row, units in enumerate(layout) for slot, unit in enumerate(units)
        }
        slots, keys = np.full((2, shape.rows * self._per_row, self._width), -1, np.int32)
        has_text = np.arange(self._width) < np.array([len(example.keys) for example in examples])[:, None]
        slots[: len(examples)][has_text] = [slot_of[unit] for unit in self._rows.units_of(groups)]
        keys[: len(examples)][has_text] = [key for example in examples for key in example.keys]

        carried = (rows % shape.rows)[:, None] * self._per_row + np.arange(self._per_row)
        targets = {"slots": slots[carried]}
        if self._is_scored:
            scores = np.array([example.score for example in examples], np.float32)
            targets["scores"] = np.resize(scores, len(slots))[carried]
        else:
            targets |= {
                "keys": keys[carried, :, None],
                "known": _known(examples, carried, keys[:, 1:].ravel().tolist()),
            }
        weights = (carried < len(examples)).astype(np.float32)
        return self._rows.fill(layout, rows)._replace(targets=targets, weights={TERM: weights})


def _known(examples: Sequence[Relations], numbers: np.ndarray, documents: list[int]) -> np.ndarray:
    columns: dict[int, list[int]] = {}
    for column, key in enumerate(documents):
        columns.setdefault(key, []).append(column)
    known = np.zeros((numbers.size, len(documents)), bool)
    for row, number in zip(known, numbers.ravel().tolist(), strict=True):
        if number < len(examples):
            row[[column for key in examples[number].positives for column in columns.get(key, ())]] = True
    return known.reshape(*numbers.shape, -1)
