"""METEOR, by NLTK."""

import functools
import os
from collections.abc import Sequence
from types import SimpleNamespace

from jbert.errors import UserError, require_extra
from jbert.scoring.scores import Scores
from jbert.scoring.texts import Candidates, References, chosen_tokenizer, lined_up, reference_count, splitter

STAGES = ("exact", "stem", "synonym")


def meteor(
    candidates: Candidates,
    references: References,
    *,
    tokenize: str | None = None,
    stages: Sequence[str] = STAGES,
    wordnet: str | os.PathLike[str] | None = None,
) -> Scores:
    """Return METEOR against the best reference. Words are aligned in stages, whose stems and synonyms are English."""
    nltk = require_extra("nltk", "metrics", "METEOR")
    from nltk.translate.meteor_score import meteor_score

    from jbert.scoring.wordnet import open_wordnet

    if "exact" not in stages or not set(stages) <= set(STAGES):
        raise UserError(f"stages cannot be {stages!r}. List exact, and any of stem and synonym.")
    texts, groups = lined_up(candidates, references)
    tokenize = chosen_tokenizer(tokenize, "none", groups)
    settings = {
        "metric": "meteor",
        "references": reference_count(groups),
        "tokenize": tokenize,
        "stages": ",".join(stage for stage in STAGES if stage in stages),
        "nltk": nltk.__version__,
    }
    # NLTK has no switch for a stage, so one that is left out is given nothing to match.
    stemmer = SimpleNamespace(stem=functools.cache(nltk.PorterStemmer().stem) if "stem" in stages else str)
    thesaurus = SimpleNamespace(synsets=lambda word: [])
    if "synonym" in stages:
        reader = open_wordnet(wordnet)
        thesaurus.synsets, settings["wordnet"] = functools.cache(reader.synsets), reader.get_version()
    split = splitter(tokenize, lowercase=True)
    segments = [
        [meteor_score(map(split, group), split(text), stemmer=stemmer, wordnet=thesaurus)]
        for text, group in zip(texts, groups, strict=True)
    ]
    return Scores(settings, ["meteor"], segments)
