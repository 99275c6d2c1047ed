"""How much each token of a text counts."""

import logging
from collections.abc import Sequence

import numpy as np

from jbert.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_TEXTS_AT_ONCE = 2048


class TokenWeights:
    """Equal weights, or each token's inverse document frequency among the references."""

    def __init__(self, tokenizer: Tokenizer, groups: Sequence[Sequence[str]], idf: bool) -> None:
        references = [reference for group in groups for reference in group]
        self.idf, self._weights, self._warned = idf and len(set(references)) > 1, np.ones(tokenizer.size), False
        if self.idf:
            frequencies = np.zeros(tokenizer.size)
            for first in range(0, len(references), _TEXTS_AT_ONCE):
                for ids in tokenizer.ids_of(references[first : first + _TEXTS_AT_ONCE]):
                    frequencies[ids] += 1  # once, however often an id is listed
            self._weights = np.log((len(references) + 1) / (frequencies + 1))
        elif idf:
            log.warning("idf needs several different references, and there is one, so every piece weighs the same.")
        self._weights[[tokenizer.cls_id, tokenizer.sep_id]] = 0

    def shares(self, ids: np.ndarray) -> np.ndarray:
        """Return the weights of a text's tokens, scaled to sum to 1."""
        weights = self._weights[ids]
        if weights.any():
            return weights / weights.sum()
        if self.idf and not self._warned:
            self._warned = True
            log.warning(
                "Some texts have only pieces that are in every reference, whose idf is 0. Those weigh the same."
            )
        return np.full(len(ids), 1 / len(ids))
