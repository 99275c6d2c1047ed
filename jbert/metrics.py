"""Metrics of generated text. docs/scoring.md is their manual, and `jbert.scoring` computes them.

Each imports its library when it is called. They are defined here, above the code that loads a model, as they take one
by name.
"""

import os
from typing import TYPE_CHECKING, TypeAlias

from jbert.errors import UserError
from jbert.progress import logging_shown
from jbert.scoring import perplexity as likelihood
from jbert.scoring.bertscore import Baseline, bertscores, chosen_layer, draw_similarities
from jbert.scoring.bleu import bleu, chrf
from jbert.scoring.cider import cider
from jbert.scoring.meteor import meteor
from jbert.scoring.model import ScoringModel
from jbert.scoring.moverscore import moverscores
from jbert.scoring.rouge import rouge, words
from jbert.scoring.scores import Scores
from jbert.scoring.texts import Candidates, References, lined_up

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jbert.api.model import Model

__all__ = [
    "Scores",
    "bertscore",
    "bertscore_by_layer",
    "bleu",
    "chrf",
    "cider",
    "meteor",
    "moverscore",
    "perplexity",
    "pseudo_perplexity",
    "rouge",
    "similarity_picture",
    "words",
]

AnyModel: TypeAlias = "Model | str | os.PathLike[str]"


def bertscore(
    candidates: Candidates,
    references: References,
    model: AnyModel,
    *,
    layer: int | None = None,
    idf: bool = False,
    baseline: Baseline | None = None,
) -> Scores:
    """Return precision, recall and F1, each against its best reference, rescaled so that a `baseline` scores 0."""
    with logging_shown():
        (texts, groups), loaded = lined_up(candidates, references), _loaded(model)
        return bertscores([texts], groups, loaded, [chosen_layer(loaded, layer)], idf, baseline)[0][0]


def bertscore_by_layer(
    candidates: Candidates, references: References, model: AnyModel, *, idf: bool = False
) -> list[Scores]:
    """Return BERTScore at every layer, from one pass. Layer 0 is the embeddings."""
    with logging_shown():
        (texts, groups), loaded = lined_up(candidates, references), _loaded(model)
        return bertscores([texts], groups, loaded, range(loaded.layers + 1), idf, None)[0]


def moverscore(candidates: Candidates, references: References, model: AnyModel, *, idf: bool = True) -> Scores:
    """Return 1 less the earth mover's distance to the nearest reference, between words and between bigrams."""
    with logging_shown():
        texts, groups = lined_up(candidates, references)
        return moverscores([texts], groups, _loaded(model), idf)[0]


def perplexity(texts: Candidates, model: AnyModel) -> Scores:
    """Return a decoder's perplexity over all tokens, and each text's `log_likelihood` in nats.

    Each text starts from the beginning token.
    """
    with logging_shown():
        return likelihood.perplexity(texts, _loaded(model))


def pseudo_perplexity(texts: Candidates, model: AnyModel) -> Scores:
    """Return an encoder's pseudo-perplexity over all tokens, and each text's `log_likelihood` in nats."""
    with logging_shown():
        return likelihood.pseudo_perplexity(texts, _loaded(model))


def similarity_picture(candidate: str, reference: str, model: AnyModel, *, layer: int | None = None) -> "Figure":
    """Draw the cosine of every two tokens, with a frame round the best of each row and of each column."""
    with logging_shown():
        return draw_similarities(candidate, reference, _loaded(model), layer)


def _loaded(model: AnyModel) -> ScoringModel:
    from jbert.api.model import Model
    from jbert.api.public import load

    if isinstance(model, str | os.PathLike):
        model = load(model)
    if not isinstance(model, Model):
        raise UserError(f"A {type(model).__name__} is not a jbert model. Pass a name, a folder, or `jbert.load(…)`.")
    return model._scoring_model
