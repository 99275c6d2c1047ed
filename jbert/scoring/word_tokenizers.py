"""Split texts into words, for the metrics that count them."""

import logging
from collections.abc import Callable, Sequence

import regex

from jbert.errors import require_extra
from jbert.scoring.texts import require_choice

log = logging.getLogger(__name__)

TOKENIZERS = ("none", "13a", "intl", "zh", "char")  # sacreBLEU's, but for those that need a download or MeCab
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"

_UNSPACED = regex.compile(f"[{UNSPACED_SCRIPTS}]{{6}}")
_ATTACHED_STOP = regex.compile(r"\w[.!?]\W?$")


def chosen_tokenizer(tokenize: str | None, default: str, candidates: Sequence[str]) -> str:
    """Return the tokenizer's name, and warn if it is the reference library's default and does not suit the text."""
    if tokenize is not None:
        require_choice("tokenize", tokenize, TOKENIZERS)
        return tokenize

    def is_common(pattern: regex.Pattern) -> bool:
        return sum(bool(pattern.search(text)) for text in candidates) > len(candidates) / 4

    if is_common(_UNSPACED):
        log.warning("The text has no spaces between its words. Set `tokenize` to zh or char.")
    elif default == "none" and is_common(_ATTACHED_STOP):
        log.warning("Words are split at spaces only, so punctuation sticks to them. Set `tokenize` to 13a or intl.")
    return default


def splitter(tokenize: str, lowercase: bool) -> Callable[[str], list[str]]:
    spaced = require_extra("sacrebleu", "metrics", "This metric").BLEU(tokenize=tokenize).tokenizer
    return lambda text: spaced(text.lower() if lowercase else text).split()
