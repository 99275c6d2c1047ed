"""SQuAD's exact match and F1."""

import re
import string
from collections import Counter
from collections.abc import Sequence

from jbert.scoring.classes import ratio

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:the|an?)\b")


def answer_scores(truth: Sequence[Sequence[str]], predicted: Sequence[str]) -> dict[str, float]:
    """Each prediction against the true answer that suits it best. With no true answer, the empty one is right."""
    exact, overlap = 0, 0.0
    for answers, prediction in zip(truth, predicted, strict=True):
        accepted, words = list(filter(None, map(_words, answers))) or [[]], _words(prediction)
        exact += words in accepted
        overlap += max(_f1(answer, words) for answer in accepted)
    return {"exact_match": ratio(exact, len(truth)), "f1": ratio(overlap, len(truth))}


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(answer: list[str], words: list[str]) -> float:
    shared = (Counter(answer) & Counter(words)).total()
    return 1.0 if answer == words else 2 * shared / (len(answer) + len(words))
