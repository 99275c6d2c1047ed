"""Notice a column that holds the ids of texts where it should hold the texts."""

import re
from collections.abc import Sequence

_ID = re.compile(r"(?=\S*\d)[\w.:/#-]+|\w+://\S+", re.ASCII)
_PRINTED_NUMBERS = re.compile(r"\[[\d\s,]+\]")


def are_ids(texts: Sequence[str]) -> bool:
    """Return True if most of the texts are numbers, codes with digits or links. A plain word is a text."""
    return 2 * sum(bool(_ID.fullmatch(text[:200]) or _PRINTED_NUMBERS.fullmatch(text)) for text in texts) > len(texts)
