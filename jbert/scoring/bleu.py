"""BLEU and chrF, by sacreBLEU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jbert.errors import require_extra
from jbert.scoring.classes import ratio
from jbert.scoring.scores import Scores
from jbert.scoring.texts import Candidates, References, chosen_tokenizer, lined_up, require_choice

SMOOTHINGS = ("exp", "none", "floor", "add-k")
BREVITY_PENALTIES = ("exponential", "linear")

_ORDERS = 4


def bleu(
    candidates: Candidates,
    references: References,
    *,
    tokenize: str | None = None,
    lowercase: bool = False,
    smooth: str = "exp",
    brevity: str = "exponential",
) -> Scores:
    """Return corpus BLEU, and each segment's sentence BLEU, which leaves out the orders that it is too short for."""
    scorer_type = require_extra("sacrebleu", "metrics", "BLEU").BLEU
    require_choice("smooth", smooth, SMOOTHINGS)
    require_choice("brevity", brevity, BREVITY_PENALTIES)
    texts, groups = lined_up(candidates, references)
    options: dict[str, Any] = dict(tokenize=chosen_tokenizer(tokenize, "13a", groups), lowercase=lowercase)
    counter = scorer_type(**options, smooth_method="none", effective_order=True)

    def scores(counts: np.ndarray, effective_order: bool = False) -> list[float]:
        length, reference_length, *ngrams = map(int, counts)
        matches, totals = ngrams[:_ORDERS], ngrams[_ORDERS:]
        result = counter.compute_bleu(
            matches, totals, length, reference_length, smooth, effective_order=effective_order
        )
        if brevity == "linear" and result.sys_len < result.ref_len:
            return [ratio(result.score / 100, result.bp) * result.sys_len / result.ref_len]
        return [min(result.score / 100, 1)]

    counted = map(counter.sentence_score, texts, groups)
    counts = np.array(
        [[segment.sys_len, segment.ref_len, *segment.counts, *segment.totals] for segment in counted], np.float64
    )
    signature = _signature(scorer_type(**options, smooth_method=smooth), groups)
    signature += "|bp:linear" if brevity == "linear" else ""
    segments = [scores(row, effective_order=True) for row in counts]
    return Scores({"metric": "bleu", "signature": signature}, ["bleu"], segments, (counts, scores))


def chrf(candidates: Candidates, references: References, *, lowercase: bool = False, word_order: int = 0) -> Scores:
    """Return the F-score of character n-grams. `word_order=2` adds words and their pairs, which is chrF++."""
    scorer = require_extra("sacrebleu", "metrics", "chrF").CHRF(lowercase=lowercase, word_order=word_order)

    # Resampling needs each segment's counts, for which chrF has no public call. A test pins these two private ones.
    def scores(counts: np.ndarray) -> list[float]:
        return [scorer._compute_score_from_stats(counts.tolist()).score / 100]

    texts, groups = lined_up(candidates, references)
    rows = [
        scorer._extract_corpus_statistics([text], [[reference] for reference in group])[0]
        for text, group in zip(texts, groups, strict=True)
    ]
    counts = np.array(rows, np.float64)
    settings = {"metric": "chrf", "signature": _signature(scorer, groups)}
    return Scores(settings, ["chrf"], list(map(scores, counts)), (counts, scores))


def _signature(scorer: Any, groups: Sequence[Sequence[str]]) -> str:
    scorer.num_refs = len(groups[0]) if len(set(map(len, groups))) == 1 else -1  # which sacreBLEU writes as "var"
    return str(scorer.get_signature())
