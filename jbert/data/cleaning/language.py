"""Identify a document's language with CLD2. For a language that CLD2 does not know, check only the script."""

import functools
import importlib.util
import logging
from types import ModuleType
from typing import NamedTuple

import langcodes
import regex
from langcodes.data_dicts import LIKELY_SUBTAGS, MACROLANGUAGES

from jbert.errors import UserError, require_extra

log = logging.getLogger(__name__)

UNKNOWN = "und"

_SAMPLE = 20_000  # characters, from each end of a long document
_REFUSED_BY_CLD2 = regex.compile(r"[\p{Cc}\p{Cn}\p{Cs}]")
_LETTER = regex.compile(r"\p{L}")
_SCRIPT_SETS = {"Hans": ["Han"], "Hant": ["Han"], "Jpan": ["Han", "Hira", "Kana"], "Kore": ["Hang", "Han"]}
_OTHER_NAMES = {"nb": "no", "ckb": "ku", "sdh": "ku"}
_KURDISH_SCRIPTS = {"kmr": "Latn", "ckb": "Arab", "sdh": "Arab"}
_SIMPLIFIED, _TRADITIONAL = "zh", "zh-Hant"
# CLD2 knows Kurdish only in Arabic letters. In Latin ones, these words are about a fifth of any text.
_KURMANJI_WORDS = frozenset("û ji li di bi ku xwe jî yên ên wê wî vê ew ev bû tê dike hene".split())
_KURMANJI_SHARE, _FEWEST_KURMANJI_WORDS = 0.08, 3


class Guess(NamedTuple):
    """The language that most of a text is in."""

    code: str
    confidence: float  # the share of the text that is in it, halved if the identifier calls that unreliable


NO_GUESS = Guess(UNKNOWN, 0.0)


class Language(NamedTuple):
    """A language whose documents are to be kept."""

    codes: tuple[str, ...] = ()  # what the identifier calls it, if it knows it
    script: str | None = None  # a pattern for its letters, if that is to be checked

    def fits(self, text: str, guess: Guess, min_confidence: float) -> bool:
        if self.codes and guess.code not in self.codes:
            return False
        if (self.codes or not self.script) and guess.confidence < min_confidence:
            return False
        sample = _sample(text) if self.script else ""
        return not self.script or 2 * len(regex.findall(self.script, sample)) > len(_LETTER.findall(sample))


def identify(text: str) -> Guess:
    sample = _REFUSED_BY_CLD2.sub(" ", _sample(text))
    if share := _kurmanji_share(sample):
        return Guess("ku", min(share / (2 * _KURMANJI_SHARE), 0.99))
    is_reliable, _, guesses = _cld2().detect(sample, isPlainText=True)
    if guesses[0][1] == "un":  # as it says of most short texts
        is_reliable, guesses = False, _cld2().detect(sample, isPlainText=True, bestEffort=True)[2]
    _, code, percent, _ = max(guesses, key=lambda guess: guess[2])
    if code == "un":
        return NO_GUESS
    code = f"{UNKNOWN}{code[2:]}" if code.startswith("xx") else code if code == _TRADITIONAL else _standard(code)
    return Guess(code, percent / (100 if is_reliable else 200))


def _kurmanji_share(text: str) -> float:
    """Return the share of the words that are Kurmanji's commonest, or 0 if they are too few for it to be Kurmanji."""
    if "î" not in text or "ê" not in text:
        return 0
    words = text.lower().split()
    found = [word for word in words if word in _KURMANJI_WORDS]
    is_enough = len(set(found)) >= _FEWEST_KURMANJI_WORDS and len(found) >= _KURMANJI_SHARE * len(words)
    return len(found) / len(words) if is_enough else 0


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
    known, code = _known_codes(), _standard(name)
    if code == _SIMPLIFIED:
        by_script = {"Hans": (_SIMPLIFIED,), "Hant": (_TRADITIONAL,)}
        script = tag.script or (tag.territory and tag.maximize().script)
        return Language(
            by_script.get(script or "", (_SIMPLIFIED, _TRADITIONAL)), tag.script and _letters_of(tag.script)
        )
    if code in known:
        script = tag.script or _KURDISH_SCRIPTS.get(tag.language)
        return Language((code,), script and _letters_of(script))
    if not (script := tag.script or _usual_script(tag.language) or _usual_script(code)):
        raise UserError(
            f"The identifier does not know `{name}`, so only its script can be checked. "
            f"Name that, as in --language={name}-Latn or {name}-Syrc; or leave out --language."
        )
    if not tag.script and script in map(_usual_script, [*known, _TRADITIONAL]):
        group = MACROLANGUAGES.get(tag.language)
        raise UserError(
            f"The identifier does not know `{name}`, and other languages share its script. To keep every document in "
            f"that script, pass --language={tag.language}-{script}"
            + (f"; to keep its group of languages, --language={group}." if group in known else ".")
        )
    log.warning(
        f"The identifier does not know `{name}`, so every document in the script {script} is kept. "
        "The report says which languages those look like."
    )
    return Language((), _letters_of(script))


def _known_codes() -> set[str]:
    codes = dict(_cld2().LANGUAGES)
    return {_standard(codes[name]) for name in _cld2().DETECTED_LANGUAGES}


def _usual_script(code: str) -> str | None:
    return langcodes.Language.get(usual).script if (usual := LIKELY_SUBTAGS.get(code)) else None


def _letters_of(script: str) -> str:
    pattern = "(?V1)[[" + "".join(rf"\p{{Script={name}}}" for name in _SCRIPT_SETS.get(script, [script])) + r"]&&\p{L}]"
    try:
        return str(regex.compile(pattern).pattern)
    except regex.error:
        raise UserError(f"Unicode has no script {script}. Name another in --language, such as Latn or Arab.") from None


@functools.cache
def _cld2() -> ModuleType:
    return require_extra("pycld2", "clean", "--language")
