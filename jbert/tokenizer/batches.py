"""Texts as padded rows, for a user's own loop."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from jbert.errors import UserError
from jbert.tokenizer.templates import cut_to_fit

if TYPE_CHECKING:
    from jbert.tokenizer.tokenizer import Tokenizer


def padded_batch(
    tokenizer: "Tokenizer", texts: Iterable[str], pairs: Iterable[str] | None, max_length: int | None
) -> dict[str, np.ndarray]:
    frame, special, firsts = tokenizer.frame, tokenizer.special, tokenizer.ids_of(_checked(texts, "texts"))
    seconds = [None] * len(firsts) if pairs is None else tokenizer.ids_of(_checked(pairs, "pairs"))
    if len(firsts) != len(seconds):
        raise UserError(f"There are {len(firsts):,} texts and {len(seconds):,} pairs. Give each text one.")
    if max_length is not None and (room := frame.room(max_length, pairs is not None)) < 1:
        raise UserError(f"max_length={max_length} leaves no room beside the special tokens. Raise it.")
    rows = []
    for first, second in zip(firsts, seconds, strict=True):
        first, second = (first, second) if max_length is None else cut_to_fit(first, second, room)
        opening = [*frame.before, *first, *(frame.after if second is None else frame.between)]
        rows.append((opening, [] if second is None else [*second, *frame.after]))

    shape = len(rows), max_length or max((len(opening) + len(rest) for opening, rest in rows), default=0)
    pad = next((own for own in (special.pad, special.end, special.unk) if own is not None), 0)
    ids, mask, types = np.full(shape, pad, np.int32), np.zeros(shape, np.int32), np.zeros(shape, np.int32)
    for row, (opening, rest) in enumerate(rows):
        end = len(opening) + len(rest)
        ids[row, :end], mask[row, :end], types[row, len(opening) : end] = opening + rest, 1, 1
        if frame.last_type:
            types[row, end - 1] = frame.last_type
    has_types = tokenizer.has_type_ids and tokenizer.template != "ended" and (pairs is not None or frame.last_type)
    return {"input_ids": ids, "attention_mask": mask} | ({"token_type_ids": types} if has_types else {})


def _checked(texts: Iterable[str], argument: str) -> list[str]:
    listed = [texts] if isinstance(texts, str) else list(texts)
    for number, text in enumerate(listed):
        if not isinstance(text, str):
            raise UserError(f"Entry {number} of `{argument}` is {repr(text)[:60]}, which is not text. Drop it.")
    return listed
