"""METEOR, by NLTK, and where its WordNet is found."""

import functools
import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import nltk
from nltk.corpus.reader.wordnet import WordNetCorpusReader, WordNetError

from jbert.errors import UserError, first_line, require_extra
from jbert.scoring.scores import Scores
from jbert.scoring.texts import Candidates, References, chosen_tokenizer, lined_up, reference_count, splitter

STAGES = ("exact", "stem", "synonym")

SYSTEM_FOLDER = Path("/usr/share/wordnet")

_CATEGORIES = 45
_ADVICE = (
    "Run `python -m nltk.downloader wordnet` or `apt install wordnet-base`, or set `wordnet` to its folder. "
    "To score without synonyms, set `stages` to exact,stem."
)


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

    from jbert.scoring.meteor import open_wordnet

    if "exact" not in stages or not set(stages) <= set(STAGES):
        raise UserError(f"stages cannot be {stages!r}. List exact, and any of stem and synonym.")
    texts, groups = lined_up(candidates, references)
    tokenize = chosen_tokenizer(tokenize, "none", texts)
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


class _Reader(WordNetCorpusReader):
    """A reader that needs neither `lexnames` nor a map between versions, which only NLTK's copy of WordNet has."""

    def open(self, file: str) -> Any:
        if file == "lexnames":
            return io.StringIO("".join(f"{number} unnamed 0\n" for number in range(_CATEGORIES)))
        return super().open(file)

    def map_wn(self, version: str = "wordnet") -> None:
        return None


def open_wordnet(folder: str | os.PathLike[str] | None) -> WordNetCorpusReader:
    if folder is None:
        for resource in ("corpora/wordnet/", "corpora/wordnet.zip/wordnet/"):
            try:
                return _read(nltk.data.find(resource))
            except LookupError:
                continue
        if not (SYSTEM_FOLDER / "index.noun").is_file():
            raise UserError(f"METEOR's synonym stage needs WordNet, which is not installed. {_ADVICE}")
    path = Path(folder or SYSTEM_FOLDER).expanduser().resolve()
    if not (path / "index.noun").is_file():
        raise UserError(f"{folder} has no index.noun, so it is not WordNet. {_ADVICE}")
    if str(path) not in nltk.data.path:
        nltk.data.path.append(str(path))  # NLTK reads only from folders that are listed there
    return _read(str(path))


@functools.lru_cache(maxsize=1)
def _read(root: Any) -> WordNetCorpusReader:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The multilingual functions")
        try:
            return _Reader(root, None)
        except (OSError, ValueError, WordNetError) as error:
            raise UserError(f"The WordNet in {root} cannot be read: {first_line(error)}. {_ADVICE}") from None
