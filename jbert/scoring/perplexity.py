"""Perplexity, where a decoder predicts each token from those before it; and pseudo-perplexity, from all the others."""

import math
from collections.abc import Sequence

import numpy as np

from jbert.errors import UserError
from jbert.progress import Progress
from jbert.scoring.model import ScoringModel
from jbert.scoring.scores import Scores
from jbert.scoring.texts import Candidates, checked_texts, warn_of

_TEXTS_AT_ONCE, _MASKED_TEXTS_AT_ONCE = 1024, 64  # an encoder runs each once for every token


def perplexity(texts: Candidates, model: ScoringModel) -> Scores:
    if not model.is_decoder:
        raise UserError(f"{model.name} is not a decoder, so it has no perplexity. Ask for its pseudo-perplexity.")
    return _scores("perplexity", texts, model)


def pseudo_perplexity(texts: Candidates, model: ScoringModel) -> Scores:
    if model.is_decoder:
        raise UserError(f"{model.name} is a decoder, which masks nothing. Ask for its perplexity.")
    return _scores("pseudo-perplexity", texts, model)


def log_likelihoods(texts: Sequence[str], model: ScoringModel) -> dict[str, tuple[float, int]]:
    """Return each text's log likelihood, and the number of tokens that it is summed over."""
    distinct, step = list(dict.fromkeys(texts)), _TEXTS_AT_ONCE if model.is_decoder else _MASKED_TEXTS_AT_ONCE
    by_text: dict[str, tuple[float, int]] = {}
    with Progress("Scoring", len(distinct)) as progress:
        for first in range(0, len(distinct), step):
            ids = model.tokenizer.ids_of(chunk := distinct[first : first + step])
            counts = [max(len(text_ids) - model.given_tokens, 0) for text_ids in ids]
            by_text.update(zip(chunk, zip(model.log_likelihoods(ids), counts, strict=True), strict=True))
            if len(chunk) < len(distinct):
                progress.advance(len(chunk), f"{len(by_text):,}/{len(distinct):,} texts")
    return by_text


def _scores(metric: str, texts: Candidates, model: ScoringModel) -> Scores:
    listed = checked_texts(texts, "texts")
    by_text, uniform_perplexity = log_likelihoods(listed, model), model.tokenizer.size
    warn_of([not by_text[text][1] for text in listed], "an empty text, whose perplexity is the vocabulary's size")

    def scores(counts: np.ndarray) -> list[float]:
        total, tokens, segments = counts
        return [math.exp(-total / tokens) if tokens else uniform_perplexity, total / segments]

    counts = np.array([(*by_text[text], 1) for text in listed], np.float64)
    settings = {"metric": metric, "model": model.name} | ({"first_token": "given"} if model.given_tokens else {})
    return Scores(settings, [metric.replace("-", "_"), "log_likelihood"], list(map(scores, counts)), (counts, scores))
