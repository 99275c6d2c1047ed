"""Identify a document's language with CLD2. For a language that CLD2 does not know, check only the script."""

import functools
import importlib.util
import logging
from types import ModuleType
from typing import NamedTuple

import langcodes
import regex
from langcodes.data_dicts import LIKELY_SUBTAGS

from jbert.errors import UserError, require_extra

log = logging.getLogger(__name__)

UNKNOWN = "und"

_SAMPLE = 20_000  # characters, from each end of a long document
_REFUSED_BY_CLD2 = regex.compile(r"[\p{Cc}\p{Cn}\p{Cs}]")
_LETTER = regex.compile(r"\p{L}")
_SCRIPT_SETS = {"Hans": ["Han"], "Hant": ["Han"], "Jpan": ["Han", "Hira", "Kana"], "Kore": ["Hang", "Han"]}
_OTHER_NAMES = {"nb": "no"}


class Language(NamedTuple):
    """A language whose documents are to be kept."""

    name: str  # as the user gave it
    code: str | None  # if the identifier knows it
    script: str | None  # a pattern for its letters, if that is to be checked

    def fits(self, text: str, identified: str) -> bool:
        if self.code not in (None, identified):
            return False
        sample = _sample(text) if self.script else ""
        return not self.script or 2 * len(regex.findall(self.script, sample)) > len(_LETTER.findall(sample))


def identify(text: str) -> str:
    """Return the code of the language that most of the text is in."""
    sample = _REFUSED_BY_CLD2.sub(" ", _sample(text))
    _, _, guesses = _cld2().detect(sample, isPlainText=True)
    if guesses[0][1] == "un":  # as it says of most short texts
        _, _, guesses = _cld2().detect(sample, isPlainText=True, bestEffort=True)
    code = max(guesses, key=lambda guess: guess[2])[1]
    return UNKNOWN if code == "un" else f"{UNKNOWN}{code[2:]}" if code.startswith("xx") else _standard(code)


def has_identifier() -> bool:
    """Return False if CLD2 is missing, as it is on Linux for Arm unless the user has compiled it."""
    return bool(importlib.util.find_spec("pycld2"))


def _sample(text: str) -> str:
    return text if len(text) <= 2 * _SAMPLE else f"{text[:_SAMPLE]} {text[-_SAMPLE:]}"


@functools.cache
def _standard(code: str) -> str:
    """Return one code for all of a language's codes, such as `swh`, `swa` and `sw`."""
    language = str(langcodes.Language.get(code).prefer_macrolanguage().language)
    return _OTHER_NAMES.get(language, language)


def parse_language(name: str) -> Language:
    if not langcodes.tag_is_valid(name) or not (tag := langcodes.Language.get(name)).language:
        raise UserError(f"`{name}` is not a language's code. Pass one such as sw, swa or sr-Latn.")
    codes, code = dict(_cld2().LANGUAGES), _standard(name)
    if code in {_standard(codes[known]) for known in _cld2().DETECTED_LANGUAGES}:
        return Language(name, code, tag.script and _letters_of(tag.script))
    usual = LIKELY_SUBTAGS.get(tag.language) or LIKELY_SUBTAGS.get(code)
    if not (script := tag.script or (usual and langcodes.Language.get(usual).script)):
        raise UserError(
            f"The identifier does not know `{name}`, so only its script can be checked. "
            f"Name that, as in --language={name}-Latn or {name}-Syrc; or leave out --language."
        )
    log.warning(
        f"The identifier does not know `{name}`, so every document in the script {script} is kept. "
        "The report says which languages those look like."
    )
    return Language(name, None, _letters_of(script))


def _letters_of(script: str) -> str:
    pattern = "(?V1)[[" + "".join(rf"\p{{Script={name}}}" for name in _SCRIPT_SETS.get(script, [script])) + r"]&&\p{L}]"
    try:
        return str(regex.compile(pattern).pattern)
    except regex.error:
        raise UserError(f"Unicode has no script {script}. Name another in --language, such as Latn or Arab.") from None


@functools.cache
def _cld2() -> ModuleType:
    return require_extra("pycld2", "clean", "--language")
