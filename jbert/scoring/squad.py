"""SQuAD's exact match and F1."""

import re
import string
from collections import Counter
from collections.abc import Sequence

import regex

from jbert.scoring.classes import ratio
from jbert.scoring.texts import UNSPACED_SCRIPTS

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_UNSPACED = regex.compile(f"[{UNSPACED_SCRIPTS}ー]")
_UNSPACED_SHARE = 0.05  # of the questions; SQuAD itself quotes a Chinese name here and there
_ARTICLE = re.compile(r"\b(?:the|an?)\b")


def answer_scores(truth: Sequence[Sequence[str]], predicted: Sequence[str]) -> dict[str, float]:
    """Return the mean scores, each against the best true answer. Where there is none, the empty one is right."""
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
    """Return True if the answers' script has no spaces between words, so that an answer would be one word."""
    return sum(any(map(_UNSPACED.search, answers)) for answers in truth) > _UNSPACED_SHARE * len(truth)


def _characters(text: str) -> list[str]:
    """Split a script without spaces into characters, and any other into words. Full-width punctuation goes too."""
    return _words(_UNSPACED.sub(r" \g<0> ", regex.sub(r"\p{P}", "", text)))


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(answer: list[str], words: list[str]) -> float:
    shared = (Counter(answer) & Counter(words)).total()
    return 1.0 if answer == words else 2 * shared / (len(answer) + len(words))
