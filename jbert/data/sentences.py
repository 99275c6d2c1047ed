"""Split text in any script into sentences, by rules that are fast enough for a whole corpus."""

import itertools
import re
from collections.abc import Iterator, Sequence

import regex

MAX_SENTENCE_CHARACTERS = 1000
_MIN_PHRASE_CHARACTERS = 60

_CLOSERS = r"""[\p{Pe}\p{Pf}\p{Pi}"']*"""
# A full stop also ends abbreviations and sits inside numbers; a danda or an ideographic stop means one thing.
_DOUBTFUL_MARKS = r"[.!?…\u037e]"
_SURE_MARKS = r"[[\p{Sentence_Terminal}།༎༏༐༑]--[.!?．]]"
_ENDING = regex.compile(
    rf"""(?V1)(?:{_DOUBTFUL_MARKS}+{_CLOSERS}(?:\[\d+\])*\s+(?P<doubtful>)"""
    rf"""|{_SURE_MARKS}+(?:\s+[།༎])*[\p{{Pe}}\p{{Pf}}]*\s*"""
    rf"""|[!?．]+(?=[\p{{Han}}\p{{Hiragana}}\p{{Katakana}}]))"""
)
ENDS_SENTENCE = regex.compile(rf"(?V1r)(?:{_DOUBTFUL_MARKS}|{_SURE_MARKS}){_CLOSERS}$")

_GOES_ON = regex.compile(r"""(?V1)[\p{Ps}\p{Pi}"']*[[\p{Ll},;:.]--\p{Georgian}]""")  # Georgian has no capitals
_CAPITAL = regex.compile(r"\p{Lu}")
_WORD_BEFORE = regex.compile(r"(?r)[\p{L}\p{M}\d.]{0,12}")
_INITIALS = regex.compile(r"(?:\p{LC}{1,2}\.)+\p{LC}|\p{LC}")
_ABBREVIATIONS = frozenset(
    "mr mrs ms dr prof st mt ft jr sr rev gen col lt sgt capt gov sen rep hon vs cf ca al approx fig figs eq vol vols "
    "pp ch sec inc ltd co corp dept univ mme mlle sra dra hr fr nr bzw vgl ggf np tzw ul им ул стр".split()
)
_BEFORE_A_NUMBER = frozenset("no nos art op est jan feb mar apr jun jul aug sep sept oct nov dec".split())

# Thai and Lao have no full stop: a space ends a sentence or a clause.
_PHRASE_GAP = regex.compile(r"(?<=[\p{Thai}\p{Lao}])\s+(?![ๆໆฯ])(?=[\p{Thai}\p{Lao}])")
_THAI_OR_LAO = regex.compile("[\u0e01-\u0eff]")
_CUT_POINTS = [regex.compile(rf"(?r){cut}") for cut in (r"[;；؛]\s*", r"[,:]\s+|[，、،]", r"\s+", r"(?=\P{M})")]

_MIN_WIDTH, _MAX_WIDTH = 30, 135
_LINES_TO_INSPECT = 2000
_SINGLE_BREAK = re.compile(r"(?<=\S)[^\S\r\n]*(?:\r\n?|\n)[^\S\r\n]*(?=\S)")
_INSIDE_A_PHRASE = regex.compile(r"[\p{L}\p{M},-][\p{Ll}\p{Lo}]")  # the characters on both sides of a line break


def split_sentences(text: str) -> list[str]:
    """Return the sentences in order, with nothing but white space left out."""
    return [sentence for part in sentence_parts(_without_wraps(text)) if (sentence := part.strip())]


def sentence_parts(text: str) -> list[str]:
    """Cut a text after each sentence but the last, so that the parts join up to exactly the text.

    A line break ends a sentence unless the text is hard-wrapped. White space belongs to the sentence after it, because
    at the end of one it would give away how the next begins.
    """
    ends, position = [], 0
    for line in _without_wraps(text).replace("\r", "\n").split("\n"):
        sentences = _split_at_marks(line)
        if not line.isascii() and _THAI_OR_LAO.search(line):
            sentences = (phrase for sentence in sentences for phrase in _split_at_gaps(sentence))
        for sentence in sentences:
            for piece in cut_to_length(sentence, MAX_SENTENCE_CHARACTERS):
                if length := len(piece.rstrip()):
                    ends.append(position + length)
                position += len(piece)
        position += 1
    return [text[start:stop] for start, stop in itertools.pairwise([0, *ends[:-1], len(text)])]


def wrap_width(lines: Sequence[str]) -> int | None:
    """Return the width at which these stripped lines of prose are hard-wrapped, or None if they are not."""
    inner = [(line, following) for line, following in itertools.pairwise(lines) if line and following]
    if len(inner) < 2:
        return None
    width = sorted(len(line) for line, _ in inner)[len(inner) * 9 // 10]
    if not _MIN_WIDTH <= width <= _MAX_WIDTH:
        return None
    at_margin = [
        line[-1] + following[0]
        for line, following in inner
        if len(line) + 1 + min(len(following.partition(" ")[0]), width // 3) > 0.85 * width
        and not ENDS_SENTENCE.match(line)
    ]
    # The lines of verse, logs, tables and code can be as even, but they seldom end inside a phrase.
    in_phrases = sum(bool(_INSIDE_A_PHRASE.match(characters)) for characters in at_margin)
    if len(at_margin) <= len(inner) / 2 or in_phrases < len(at_margin) / 4:
        return None
    return width if any(len(split_sentences(line)) > 1 or ENDS_SENTENCE.match(line) for line in lines) else None


def _without_wraps(text: str) -> str:
    """Return a text of the same length, with spaces in place of its hard wraps."""
    lines = text.split("\n", _LINES_TO_INSPECT)[:_LINES_TO_INSPECT]
    if not wrap_width([line.strip() for line in lines]):
        return text
    return _SINGLE_BREAK.sub(lambda wrap: " " * len(wrap[0]), text)


def cut_to_length(text: str, limit: int) -> Iterator[str]:
    """Yield pieces of at most `limit` characters, each ending at the strongest break in its second half."""
    start = 0
    while len(text) - start > limit:
        breaks = (pattern.search(text, start + limit // 2, start + limit) for pattern in _CUT_POINTS)
        end = next((match.end() for match in breaks if match), start + limit)
        yield text[start:end]
        start = end
    yield text[start:]


def _split_at_marks(line: str) -> Iterator[str]:
    has_capitals = bool(_CAPITAL.search(line))
    start = 0
    for ending in _ENDING.finditer(line):
        if ending["doubtful"] is not None:
            if has_capitals and _GOES_ON.match(line, ending.end()):
                continue
            if ending[0].rstrip() == "." and _is_abbreviation(line, start, ending):
                continue
        yield line[start : ending.end()]
        start = ending.end()
    yield line[start:]


def _is_abbreviation(line: str, sentence_start: int, stop: regex.Match[str]) -> bool:
    before = _WORD_BEFORE.match(line, sentence_start, stop.start())
    word = before[0].lower() if before else ""
    if word.isdigit():  # the number of a list item
        return stop.start() - sentence_start <= 8 and line[sentence_start : stop.start()].strip() == word
    if word in _BEFORE_A_NUMBER:
        return line[stop.end() : stop.end() + 1].isdigit()
    return word in _ABBREVIATIONS or bool(_INITIALS.fullmatch(word))


def _split_at_gaps(text: str) -> Iterator[str]:
    start = 0
    for gap in _PHRASE_GAP.finditer(text):
        if min(gap.start() - start, 2 * (len(text) - gap.end())) >= _MIN_PHRASE_CHARACTERS:
            yield text[start : gap.end()]
            start = gap.end()
    yield text[start:]
