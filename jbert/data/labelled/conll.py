"""A word to a line and a blank line after each sentence: CoNLL's columns, and CoNLL-U."""

import re
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from jbert.data.labelled.columns import KNOWN_NAMES, WORDS, Columns, key
from jbert.data.labelled.source import Source
from jbert.data.readers.decoding import numbered_lines
from jbert.data.readers.formats import Text
from jbert.data.readers.reading import is_damaged
from jbert.errors import UserError

_NEW_DOCUMENT = re.compile(r"^(-DOCSTART-|# newdoc\b)", re.MULTILINE)
_COMMENT = re.compile(r"# [\w.:-]+ = |# new(doc|par)\b")
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's ranges and empty nodes
_ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
_CONLL_U = "id form lemma upos xpos feats head deprel deps misc".split()
_AFTER_THE_WORD = {2: ["pos", "chunk"], 3: ["pos", "chunk", "ner"], 4: ["lemma", "pos", "chunk", "ner"]}


class Sentence(NamedTuple):
    """One sentence of a CoNLL file."""

    place: str
    continues_document: bool
    words: tuple[str, ...]
    tags: tuple[str, ...] | None
    id: str | None = None


def _cells(line: str) -> list[str]:
    """Only tabs and plain spaces separate, since any other space may be a word."""
    line = line.rstrip(" \t\n").lstrip("\ufeff")
    return [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else re.findall(r"[^ ]+", line)


def _sample_rows(text: Text) -> list[list[str]]:
    lines = [line for line in text.sample.split("\n", 2000)[:2000] if not _NEW_DOCUMENT.match(line)]
    return [row for line in lines if not (line.startswith("# ") and "=" in line) and (row := _cells(line))]


def is_conll(text: Text, path: str) -> bool:
    """As against a sentence to a line."""
    if _NEW_DOCUMENT.search(text.sample) or re.search(r"(?i)\.(conll\w*|iob2?|bio)(\.\w+)?$", path):
        return True
    rows = _sample_rows(text)
    width = statistics.mode(map(len, rows)) if rows else 0
    if width == 1:
        are_words = statistics.median(len(row[0]) for row in rows) < 8  # a Chinese sentence has no spaces either
        return are_words and all(len(row) == 1 for row in rows) and "\n\n" in text.sample.strip()
    tagged = sum(len(row) == width and row[-1].isupper() for row in rows)
    entities = sum(bool(_ENTITY_TAG.fullmatch(row[-1])) for row in rows)
    return text.sample.count("\t") >= len(rows) > 0 or entities > len(rows) / 2 or tagged > max(len(rows) * 0.7, 2)


def conll_sentences(source: Source, text: Text) -> Iterator[Sentence]:
    if not (rows := _sample_rows(text)):
        return
    reading, width = source.reading, statistics.mode(map(len, rows))
    has_header = width > 1 and len(rows[0]) == width and KNOWN_NAMES.issuperset(map(key, rows[0]))
    names = rows[0] if has_header else _names(rows, width)
    word, tag = _positions(source, Columns(names, [], reading))
    in_documents, continues = bool(_NEW_DOCUMENT.search(text.sample)), False
    for block in _blocks(source, text):
        words: list[tuple[str, list[str]]] = []
        for place, line in block:
            cells = _cells(line)
            is_comment = _COMMENT.match(line) or (line.startswith("# ") and len(cells) != width and not words)
            if _NEW_DOCUMENT.match(line):
                in_documents, continues = True, False
            elif has_header and cells == names:
                has_header = False
            elif not is_comment and not (names is _CONLL_U and _NOT_A_WORD.fullmatch(cells[0])):
                words.append((place, cells))
        if words and _is_sound(words, width, tag, source):
            tags = None if tag is None else tuple(cells[tag] for _, cells in words)
            yield Sentence(f"{reading.path}, {words[0][0]}", continues, tuple(cells[word] for _, cells in words), tags)
            continues = in_documents


def _blocks(source: Source, text: Text) -> Iterator[list[tuple[str, str]]]:
    block: list[tuple[str, str]] = []
    for place, line in numbered_lines(text.stream, source.reading):
        line = line.lstrip("\ufeff")
        is_blank = not line.strip(" \t\n")
        if is_blank or _NEW_DOCUMENT.match(line):
            yield block
            block = []
        if not is_blank:
            block.append((place, line))
    yield block


def _names(rows: list[list[str]], width: int) -> list[str]:
    firsts = [row[0] for row in rows if len(row) == width]
    is_numbered = width > 2 and all(first.isdecimal() or _NOT_A_WORD.fullmatch(first) for first in firsts)
    if is_numbered and width == len(_CONLL_U):
        return _CONLL_U
    names = ["id", "word"] if is_numbered else ["word"]
    unnamed = [f"column {number + 1}" for number in range(len(names), width)]
    return names + _AFTER_THE_WORD.get(len(unnamed), unnamed)


def _positions(source: Source, columns: Columns) -> tuple[int, int | None]:
    names, wanted = columns.names, key(source.config.label_field or "")
    word = names.index(columns.require("words", "text_field", ("form", *WORDS)))
    if not source.labelled:
        return word, None
    if len(names) == 1:
        raise UserError(
            f"{source.reading.path} has no tags. Put each word's tag after it, with a space or a tab between."
        )
    if names is _CONLL_U and wanted in ("", "pos"):
        return word, names.index("upos")
    if (
        not wanted
        or (wanted == "ner" and not columns.called("ner"))
        or (wanted in ("pos", "chunk") and len(names) == 2)
    ):
        return word, len(names) - 1
    return word, names.index(columns.require("tags", "label_field", ()))


def _is_sound(words: list[tuple[str, list[str]]], width: int, tag: int | None, source: Source) -> bool:
    """One bad line spoils its whole sentence."""
    for place, cells in words:
        if any(map(is_damaged, cells)):
            source.reading.bad_bytes(place)
        elif len(cells) != width and not (tag is None and len(cells) == 1 and width == 2):
            source.reading.bad_record(
                place, f"not {width} columns, as other lines have", "Give each line one word and its tags"
            )
        elif tag is not None and (not cells[tag] or (width == len(_CONLL_U) and tag == 3 and cells[tag] == "_")):
            source.reading.bad_record(place, "no tag", "Give it one")
        else:
            continue
        return False
    return True
