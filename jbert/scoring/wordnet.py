"""Find WordNet, and open it with NLTK's reader."""

import functools
import io
import os
import warnings
from pathlib import Path
from typing import Any

import nltk
from nltk.corpus.reader.wordnet import WordNetCorpusReader, WordNetError

from jbert.errors import UserError, first_line

SYSTEM_FOLDER = Path("/usr/share/wordnet")

_CATEGORIES = 45
_ADVICE = (
    "Run `python -m nltk.downloader wordnet` or `apt install wordnet-base`, or set `wordnet` to its folder. "
    "To score without synonyms, set `stages` to exact,stem."
)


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
