"""Precision, recall and F of shared words, and ROUGE, by rouge-score."""

import functools
import importlib.metadata
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace

import regex

from jbert.errors import check_extra
from jbert.scoring.classes import row_from_counts
from jbert.scoring.scores import Scores
from jbert.scoring.texts import Candidates, References, chosen_tokenizer, lined_up, reference_count, splitter, warn_of

PARTS = ("precision", "recall", "f1")

_ROUGES = ("rouge1", "rouge2", "rougeL")
_FOREIGN_LETTER = regex.compile(r"[^\P{L}a-zA-Z]")
_FOREIGN_SHARE = 0.003  # English has fewer, and is split as in published scores
_LONGEST_UNSTEMMED = 3  # as in rouge-score


def words(
    candidates: Candidates, references: References, *, tokenize: str | None = None, lowercase: bool = False
) -> Scores:
    """Return the precision, recall and F1 of shared words in any order, against the reference with the best F1."""
    texts, groups = lined_up(candidates, references)
    tokenize = chosen_tokenizer(tokenize, "none", groups)
    split, segments = splitter(tokenize, lowercase), []
    for text, group in zip(texts, groups, strict=True):
        candidate, bags = Counter(split(text)), (Counter(split(reference)) for reference in group)
        rows = (row_from_counts("", (candidate & bag).total(), candidate.total(), bag.total()) for bag in bags)
        best = max(rows, key=lambda row: row.f1)
        segments.append([best.precision, best.recall, best.f1])
    settings = {"metric": "words", "references": reference_count(groups), "tokenize": tokenize, "lowercase": lowercase}
    return Scores(settings, PARTS, segments)


def rouge(candidates: Candidates, references: References, *, tokenize: str | None = None, stem: bool = False) -> Scores:
    """Return the F1 of ROUGE-1, -2 and -L, then their precision and recall. Case and punctuation do not count."""
    check_extra("rouge_score", "metrics", "ROUGE")
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    texts, groups = lined_up(candidates, references)
    all_references = "".join(group[0] for group in groups)
    if tokenize or len(_FOREIGN_LETTER.findall(all_references)) > _FOREIGN_SHARE * len(all_references):
        tokenize = chosen_tokenizer(tokenize, "intl", groups)
    if tokenize is None:
        warn_of(
            [any(map(_FOREIGN_LETTER.search, [text, *group])) for text, group in zip(texts, groups, strict=True)],
            "letters beyond a to z, which ROUGE drops. To keep them, set `tokenize` to intl, zh or char",
        )
        tokenizer = DefaultTokenizer(stem)
    else:
        tokenizer = SimpleNamespace(tokenize=_in_any_script(tokenize, stem))
    scorer, segments = RougeScorer(_ROUGES, tokenizer=tokenizer), []
    for text, group in zip(texts, groups, strict=True):
        best = scorer.score_multi(group, text)
        segments.append([best[name].fmeasure for name in _ROUGES] + [x for name in _ROUGES for x in best[name][:2]])
    settings = {
        "metric": "rouge",
        "references": reference_count(groups),
        "tokenize": tokenize or "a-z0-9",
        "stem": stem,
        "rouge-score": importlib.metadata.version("rouge-score"),
    }
    return Scores(settings, [*_ROUGES, *(f"{name}_{part}" for name in _ROUGES for part in PARTS[:2])], segments)


def _in_any_script(tokenize: str, stem: bool) -> Callable[[str], list[str]]:
    from nltk.stem import PorterStemmer

    split, stem_of = splitter(tokenize, lowercase=True), functools.cache(PorterStemmer().stem)
    return lambda text: [
        stem_of(word) if stem and len(word) > _LONGEST_UNSTEMMED else word
        for word in split(text)
        if regex.search(r"\w", word)
    ]
