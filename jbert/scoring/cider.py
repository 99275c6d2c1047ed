"""CIDEr: the cosine between tf-idf vectors of n-grams, averaged over a segment's references."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from jbert.errors import UserError
from jbert.scoring.classes import ratio
from jbert.scoring.scores import Scores
from jbert.scoring.texts import Candidates, References, chosen_tokenizer, lined_up, reference_count, splitter

_ORDERS = range(1, 5)
_SIGMA = 6  # of the length penalty, in words
_SCALE = 10


class _Vector(NamedTuple):
    weights: dict[tuple[str, ...], float]
    norm: float


def cider(
    candidates: Candidates, references: References, *, tokenize: str | None = None, lowercase: bool = False
) -> Scores:
    """Return `cider`, which is CIDEr-D as COCO reports it, and `cider_plain`, without clipping or length penalty."""
    texts, groups = lined_up(candidates, references)
    if len(set(map(frozenset, groups))) == 1:
        raise UserError(
            "CIDEr weighs an n-gram by how few segments' references have it, so with the references of one segment "
            "every score is 0. Score the whole test set at once."
        )
    tokenize = chosen_tokenizer(tokenize, "none", groups)
    split = splitter(tokenize, lowercase)
    frequencies: Counter[tuple[str, ...]] = Counter()
    for group in groups:
        frequencies.update({gram for words in map(split, group) for order in _ORDERS for gram in _grams(words, order)})

    def vectors(words: list[str]) -> list[_Vector]:
        weighted = (
            {gram: count * math.log(len(groups) / frequencies.get(gram, 1)) for gram, count in counts.items()}
            for counts in (_grams(words, order) for order in _ORDERS)
        )
        return [_Vector(weights, math.hypot(*weights.values())) for weights in weighted]

    segments = []
    for words, group in zip(map(split, texts), groups, strict=True):
        candidate_vectors, cosines = vectors(words), []
        for reference in map(split, group):
            penalty = math.exp(-((len(words) - len(reference)) ** 2) / (2 * _SIGMA**2))
            for candidate, gold in zip(candidate_vectors, vectors(reference), strict=True):
                shared = [(weight, gold.weights.get(gram, 0)) for gram, weight in candidate.weights.items()]
                products = penalty * sum(min(a, b) * b for a, b in shared), sum(a * b for a, b in shared)
                cosines.append([ratio(product, candidate.norm * gold.norm) for product in products])
        segments.append(_SCALE * np.mean(cosines, axis=0))
    settings = {"metric": "cider", "references": reference_count(groups), "tokenize": tokenize, "lowercase": lowercase}
    return Scores(settings, ["cider", "cider_plain"], segments)


def _grams(words: list[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[start : start + order]) for start in range(len(words) - order + 1))
