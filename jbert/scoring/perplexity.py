"""Pseudo-perplexity: how well a masked model predicts each token of a text from all the others."""

import math

import numpy as np

from jbert.progress import Progress
from jbert.scoring.model import ScoringModel
from jbert.scoring.scores import Scores
from jbert.scoring.texts import Candidates, checked_texts, warn_of

_TEXTS_AT_ONCE = 64  # each is run once for every token


def pseudo_perplexity(texts: Candidates, model: ScoringModel) -> Scores:
    listed = checked_texts(texts, "texts")
    distinct = list(dict.fromkeys(listed))
    found: dict[str, tuple[float, int]] = {}  # each text's log likelihood and tokens
    with Progress("Scoring", len(distinct)) as progress:
        for first in range(0, len(distinct), _TEXTS_AT_ONCE):
            ids = model.tokenizer.ids_of(some := distinct[first : first + _TEXTS_AT_ONCE])
            found.update(zip(some, zip(model.log_likelihoods(ids), map(len, ids), strict=True), strict=True))
            if len(some) < len(distinct):
                progress.advance(len(some), f"{len(found):,}/{len(distinct):,} texts")
    uniform_perplexity = model.tokenizer.size
    warn_of([not found[text][1] for text in listed], "an empty text, whose perplexity is the vocabulary's size")

    def scores(counts: np.ndarray) -> list[float]:
        total, pieces, segments = counts
        return [math.exp(-total / pieces) if pieces else uniform_perplexity, total / segments]

    counts = np.array([(*found[text], 1) for text in listed], np.float64)
    settings = {"metric": "pseudo-perplexity", "model": model.name}
    return Scores(settings, ["pseudo_perplexity", "log_likelihood"], list(map(scores, counts)), (counts, scores))
