"""Read CoNLL and CoNLL-U files, which have a word on each line and a blank line after each sentence."""

import re
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from jbert.data.checks.tags import comes_before_words, holds_entity_tags, tag_columns
from jbert.data.labelled.columns import KNOWN_NAMES, TAGS, WORDS, Columns
from jbert.data.labelled.source import Source
from jbert.data.readers.decoding import numbered_lines
from jbert.data.readers.fields import key
from jbert.data.readers.formats import Text
from jbert.data.readers.reading import is_damaged, option
from jbert.errors import UserError

_NEW_DOCUMENT = re.compile(r"^(-DOCSTART-|# newdoc\b)", re.MULTILINE)
_COMMENT = re.compile(r"# [\w.:-]+ = |# new(doc|par)\b")
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's ranges and empty nodes
_ENTITY_TAG = re.compile(r"O|[BIMESLU]-\S+", re.IGNORECASE)
_CONLL_U = "id form lemma upos xpos feats head deprel deps misc".split()
_AFTER_THE_WORD = {2: ["pos", "chunk"], 3: ["pos", "chunk", "ner"], 4: ["lemma", "pos", "chunk", "ner"]}


class Sentence(NamedTuple):
    """A sentence's words and their tags, before documents are numbered."""

    place: str
    continues_document: bool
    words: tuple[str, ...]
    tags: tuple[str, ...] | None
    id: str | None = None
    written: str | None = None  # the text that the words were found in


def _cells(line: str) -> list[str]:
    """Split a line into cells. Only tabs and plain spaces separate, since any other space may be a word."""
    line = line.rstrip(" \t\n").lstrip("\ufeff")
    return [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else re.findall(r"[^ ]+", line)


def _sample_rows(text: Text) -> list[list[str]]:
    lines = [line for line in text.sample.split("\n", 2000)[:2000] if not _NEW_DOCUMENT.match(line)]
    rows = [row for line in lines if not (line.startswith("# ") and "=" in line) and (row := _cells(line))]
    words = [row for row in rows if not row[0].startswith("#")]
    return words if _are_numbered(words[1:]) else rows


def _are_numbered(rows: list[list[str]]) -> bool:
    """Return True if each line opens with its word's number."""
    return len(rows) > 0 and all(len(row) > 1 and (row[0].isdecimal() or _NOT_A_WORD.fullmatch(row[0])) for row in rows)


def is_conll(text: Text, path: str) -> bool:
    """Return True if the file has a word on each line, and False if it has a sentence on each."""
    if _NEW_DOCUMENT.search(text.sample) or re.search(r"(?i)\.(conll\w*|iob2?|bio)(\.\w+)?$", path):
        return True
    rows = _sample_rows(text)
    width = statistics.mode(map(len, rows)) if rows else 0
    if width == 1:
        are_words = statistics.median(len(row[0]) for row in rows) < 8  # a Chinese sentence has no spaces either
        return are_words and all(len(row) == 1 for row in rows) and "\n\n" in text.sample.strip()
    tagged = sum(len(row) == width and row[-1].isupper() for row in rows)
    entities = max(sum(bool(_ENTITY_TAG.fullmatch(row[end])) and len(row) == width for row in rows) for end in (0, -1))
    return text.sample.count("\t") >= len(rows) > 0 or entities > len(rows) / 2 or tagged > max(len(rows) * 0.7, 2)


def conll_sentences(source: Source, text: Text) -> Iterator[Sentence]:
    if not (rows := _sample_rows(text)):
        return
    reading, width = source.reading, statistics.mode(map(len, rows))
    has_header = width > 1 and len(rows[0]) == width and _is_header(rows[0], source)
    body = [row for row in rows[has_header:] if len(row) == width]
    names = rows[0] if has_header else _names(body, width)
    columns = Columns(names, [], reading, source.trained, has_header)
    word, tag = _positions(source, columns, body)
    source.inputs = columns.as_inputs(text_field=names[word], label_field=None if tag is None else names[tag])
    is_numbered = names[0] == "id" and _are_numbered(body)
    in_documents, continues = bool(_NEW_DOCUMENT.search(text.sample)), False
    for block in _blocks(source, text):
        words: list[tuple[str, list[str]]] = []
        for place, line in block:
            cells = _cells(line)
            is_comment = _COMMENT.match(line) or (line.startswith("# ") and len(cells) != width and not words)
            is_comment = is_comment or (is_numbered and line.startswith("#"))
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


def _is_header(row: list[str], source: Source) -> bool:
    keys = set(map(key, row))
    named = {key(name) for name in source.schema.named if not name.isdecimal()}
    has_words = not keys.isdisjoint(["form", *WORDS[1].split()])
    return KNOWN_NAMES.issuperset(keys) or (has_words and not keys.isdisjoint([*" ".join(TAGS).split(), *named]))


def _names(rows: list[list[str]], width: int) -> list[str]:
    is_numbered = _are_numbered(rows) and (width > 2 or [row[0] for row in rows[:2]] in (["1", "2"], ["0", "1"]))
    if is_numbered and width == len(_CONLL_U):
        return _CONLL_U
    if not is_numbered and width > 1 and comes_before_words(*([row[n] for row in rows] for n in (0, -1))):
        return [*(f"column {number}" for number in range(1, width)), "word"]
    names = ["id", "word"] if is_numbered else ["word"]
    unnamed = [f"column {number + 1}" for number in range(len(names), width)]
    is_usual = len(unnamed) < 3 or holds_entity_tags([row[-1] for row in rows])
    return names + (_AFTER_THE_WORD.get(len(unnamed), unnamed) if is_usual else unnamed)


def _positions(source: Source, columns: Columns, rows: list[list[str]]) -> tuple[int, int | None]:
    """Return the columns of the words and of the tags."""
    names, config = columns.names, source.config
    if not columns.has_header:  # then the words are found by their look, and may lie elsewhere than in training
        columns.trained = {setting: name for setting, name in columns.trained.items() if setting != "text_field"}
    word = names.index(columns.require("words", "text_field", ("form", *WORDS)))
    if not source.labelled:
        return word, None
    others = [number for number, name in enumerate(names) if number != word and (number or name != "id")]
    if not others:
        raise UserError(
            f"{source.reading.path} has no tags. Put each word's tag after it, with a space or a tab between."
        )
    requested = key(config.label_field or "")
    if not requested and (recalled := columns.recalled(columns.trained.get("label_field"))) not in (None, names[word]):
        return word, names.index(str(recalled))
    if names is _CONLL_U and requested in ("", "pos"):
        return word, names.index("upos")
    # These usual names also stand for a column of tags that has no name, which is then found by its look.
    is_unnamed = not columns.called("ner") if requested == "ner" else requested in ("pos", "chunk") and len(names) < 3
    if requested and not is_unnamed:
        return word, names.index(columns.require("tags", "label_field", ()))
    if columns.has_header and (named := columns.find("label_field", TAGS, [names[word]]) if not requested else None):
        return word, names.index(named)
    fitting = tag_columns({number: [row[number] for row in rows] for number in others}, [row[word] for row in rows])
    if len(fitting) != 1:
        shown = (
            f"{number + 1} ({', '.join(list(dict.fromkeys(row[number] for row in rows))[:3])})"
            for number in fitting or others
        )
        raise UserError(
            f"{source.reading.path}: the tags could be in column {' or '.join(shown)}. "
            f"Say which with {option('label_field', 'NUMBER')}."
        )
    if fitting[0] != len(names) - 1:
        source.reading.notice(f"column {fitting[0] + 1} holds the tags, and not the last")
    return word, fitting[0]


def _is_sound(words: list[tuple[str, list[str]]], width: int, tag: int | None, source: Source) -> bool:
    """Return True if no line of the sentence is bad. One bad line spoils all of it."""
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
