"""Which language a document is in, by CLD2; or for a language that it does not know, whether the script is right."""

import functools
import logging
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import langcodes
import regex
from langcodes.data_dicts import LIKELY_SUBTAGS

from jbert.errors import UserError

log = logging.getLogger(__name__)

UNKNOWN = "und"

_SAMPLE = 20_000  # characters, from each end of a long document
_REFUSED_BY_CLD2 = regex.compile(r"[\p{Cc}\p{Cn}\p{Cs}]")
_LETTER = regex.compile(r"\p{L}")
_SCRIPT_SETS = {"Hans": ["Han"], "Hant": ["Han"], "Jpan": ["Han", "Hira", "Kana"], "Kore": ["Hang", "Han"]}
_OTHER_NAMES = {"nb": "no"}


class Language(NamedTuple):
    """One that is wanted."""

    name: str  # as the user gave it
    code: str | None  # if the identifier knows it
    script: str | None  # a pattern for its letters, if that is to be checked

    def fits(self, text: str, identified: str) -> bool:
        if self.code not in (None, identified):
            return False
        sample = _sample(text) if self.script else ""
        return not self.script or 2 * len(regex.findall(self.script, sample)) > len(_LETTER.findall(sample))


def wanted_languages(names: Sequence[str]) -> list[Language]:
    return list(map(_language, names))


def identify(text: str) -> str:
    """The code of the language that most of the text is in."""
    sample = _REFUSED_BY_CLD2.sub(" ", _sample(text))
    _, _, found = _cld2().detect(sample, isPlainText=True)
    if found[0][1] == "un":  # as it says of most short texts
        _, _, found = _cld2().detect(sample, isPlainText=True, bestEffort=True)
    code = max(found, key=lambda own: own[2])[1]
    return UNKNOWN if code == "un" else f"{UNKNOWN}{code[2:]}" if code.startswith("xx") else _standard(code)


def has_identifier() -> bool:
    try:
        return bool(_cld2())
    except UserError:
        return False


def _sample(text: str) -> str:
    return text if len(text) <= 2 * _SAMPLE else f"{text[:_SAMPLE]} {text[-_SAMPLE:]}"


@functools.cache
def _standard(code: str) -> str:
    """One name for `swh`, `swa` and `sw`."""
    language = str(langcodes.Language.get(code).prefer_macrolanguage().language)
    return _OTHER_NAMES.get(language, language)


def _language(name: str) -> Language:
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
    pattern = "(?V1)[[" + "".join(rf"\p{{Script={own}}}" for own in _SCRIPT_SETS.get(script, [script])) + r"]&&\p{L}]"
    try:
        return str(regex.compile(pattern).pattern)
    except regex.error:
        raise UserError(f"Unicode has no script {script}. Name another in --language, such as Latn or Arab.") from None


def _cld2() -> ModuleType:
    try:
        import pycld2
    except ModuleNotFoundError:
        raise UserError(
            "--language needs CLD2, which on Linux for Arm must be compiled. "
            "With a C++ compiler at hand, run `uv pip install pycld2`."
        ) from None
    module: ModuleType = pycld2
    return module
