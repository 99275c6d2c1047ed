"""Split text in any script into sentences, by rules that are fast enough for a whole corpus."""

from collections.abc import Iterator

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


def split_sentences(text: str) -> list[str]:
    """Return the sentences in order, with nothing but white space left out. A line break always ends one."""
    sentences: list[str] = []
    for line in text.split("\n"):
        parts = _split_at_marks(line)
        if not line.isascii() and _THAI_OR_LAO.search(line):
            parts = (phrase for sentence in parts for phrase in _split_at_gaps(sentence))
        for sentence in parts:
            sentences += filter(None, map(str.strip, cut_to_length(sentence, MAX_SENTENCE_CHARACTERS)))
    return sentences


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
            yield text[start : gap.start()]
            start = gap.end()
    yield text[start:]
