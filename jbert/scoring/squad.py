"""SQuAD's exact match and F1."""

import re
import string
from collections import Counter
from collections.abc import Sequence

import regex

from jbert.scoring.classes import ratio

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー]")
_UNSPACED_SHARE = 0.05  # of the questions; SQuAD itself quotes a Chinese name here and there
_ARTICLE = re.compile(r"\b(?:the|an?)\b")


def answer_scores(truth: Sequence[Sequence[str]], predicted: Sequence[str]) -> dict[str, float]:
    """Each prediction against the true answer that suits it best. With no true answer, the empty one is right."""
    return {name: ratio(sum(values), len(values)) for name, values in each_answers_scores(truth, predicted).items()}


def each_answers_scores(truth: Sequence[Sequence[str]], predicted: Sequence[str]) -> dict[str, list[float]]:
    exact, overlap = [], []
    split = _characters if is_scored_by_character(truth) else _words
    for answers, prediction in zip(truth, predicted, strict=True):
        accepted, words = list(filter(None, map(split, answers))) or [[]], split(prediction)
        exact.append(float(words in accepted))
        overlap.append(max(_f1(answer, words) for answer in accepted))
    return {"exact_match": exact, "f1": overlap}


def is_scored_by_character(truth: Sequence[Sequence[str]]) -> bool:
    """Whether the answers are in a script that puts no spaces between words, where a whole answer is one "word"."""
    return sum(any(map(_UNSPACED.search, answers)) for answers in truth) > _UNSPACED_SHARE * len(truth)


def _characters(text: str) -> list[str]:
    """Those of such a script, and any other words whole. All punctuation goes, full-width too."""
    return _words(_UNSPACED.sub(r" \g<0> ", regex.sub(r"\p{P}", "", text)))


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(answer: list[str], words: list[str]) -> float:
    shared = (Counter(answer) & Counter(words)).total()
    return 1.0 if answer == words else 2 * shared / (len(answer) + len(words))
