"""Check candidates and their references, line them up, and split them into words."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import regex

from jbert.errors import UserError, require_extra

log = logging.getLogger(__name__)

Candidates = str | Iterable[str]
References = str | Iterable[str | Iterable[str]]  # for each candidate, one or several

TOKENIZERS = ("none", "13a", "intl", "zh", "char")  # sacreBLEU's, but for those that need a download or MeCab
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"

_UNSPACED = regex.compile(rf"[{UNSPACED_SCRIPTS}]{{6}}|^[\P{{L}}]*[{UNSPACED_SCRIPTS}]{{2}}\S*$")
_UNSPACED_BUT_NOT_CHINESE = regex.compile(rf"(?!\p{{Han}})[{UNSPACED_SCRIPTS}]")
_ATTACHED_STOP = regex.compile(r"\w[.!?]\W?$")


def checked_texts(texts: Candidates, what: str = "candidates") -> list[str]:
    listed = [texts] if isinstance(texts, str) else list(texts)
    if not listed:
        raise UserError(f"There are no {what}. Pass at least one text.")
    return [_text(text, f"{what}[{number}]") for number, text in enumerate(listed)]


def lined_up(candidates: Candidates, references: References) -> tuple[list[str], list[list[str]]]:
    """Return the candidates, and a list of references for each. An empty reference stays only if there is no other."""
    texts = checked_texts(candidates)
    listed: list[Any] = [references] if isinstance(references, str) else list(references)
    if isinstance(candidates, str) and all(isinstance(reference, str) for reference in listed):
        listed = [listed]
    if len(texts) != len(listed):
        raise UserError(
            f"There are {len(texts):,} candidates and {len(listed):,} references. "
            "Give each candidate one reference, or one list of them."
        )
    groups = []
    for number, group in enumerate(listed):
        several = group if isinstance(group, Iterable) and not isinstance(group, str | bytes) else [group]
        groups.append([text for entry in several if (text := _text(entry, f"references[{number}]"))] or [""])
    warn_of([not text for text in texts], "an empty candidate, which scores 0")
    warn_of([not group[0] for group in groups], "an empty reference, which scores 0")
    return texts, groups


def warn_of(affected: Sequence[bool], problem: str) -> None:
    if count := sum(affected):
        log.warning(f"{count:,} of {len(affected):,} segments (first: number {affected.index(True) + 1}): {problem}.")


def reference_count(groups: Sequence[Sequence[str]]) -> int | str:
    counts = set(map(len, groups))
    return counts.pop() if len(counts) == 1 else "varies"


def require_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UserError(f"{name} cannot be {value!r}. Choose from: {', '.join(choices)}.")


def _text(text: Any, place: str) -> str:
    if not isinstance(text, str):
        raise UserError(f"{place} holds {repr(text)[:60]}, which is not text. Drop it, or pass an empty text.")
    return text.strip()


def chosen_tokenizer(tokenize: str | None, default: str, groups: Sequence[Sequence[str]]) -> str:
    """Return the tokenizer that is named, or else one that suits the references, so that all systems get the same."""
    if tokenize is not None:
        require_choice("tokenize", tokenize, TOKENIZERS)
        return tokenize

    def is_common(pattern: regex.Pattern) -> bool:
        return sum(bool(pattern.search(group[0])) for group in groups) > len(groups) / 4

    if is_common(_UNSPACED):
        return "char" if is_common(_UNSPACED_BUT_NOT_CHINESE) else "zh"
    return "13a" if default == "none" and is_common(_ATTACHED_STOP) else default


def splitter(tokenize: str, lowercase: bool) -> Callable[[str], list[str]]:
    spaced = require_extra("sacrebleu", "metrics", "This metric").BLEU(tokenize=tokenize).tokenizer
    return lambda text: spaced(text.lower() if lowercase else text).split()
