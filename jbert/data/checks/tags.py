"""Decide which column holds tags, and whether they are spelt in one way."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from jbert.data.readers.reading import Reading
from jbert.errors import UserError

_ENTITY_TAG = re.compile(r"([BIMESLU])[-_:](.+)|(.+)-([BIMESLU])", re.IGNORECASE)
_CHUNKS = {"NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "CONJP", "INTJ", "LST", "UCP"}
_PLACEHOLDERS = {"", "-", "_", "--"}
_OUTSIDE = {"O", "o", "0"}


def holds_entity_tags(values: Sequence[str]) -> bool:
    return sum(value in ("O", "o") or bool(_ENTITY_TAG.fullmatch(value)) for value in values) > 0.9 * len(values)


def tag_columns(columns: Mapping[int, Sequence[str]], words: Sequence[str]) -> list[int]:
    """Return the columns that could hold the tags. Entity tags come before chunk tags, and those before any others."""
    entities = [number for number, values in columns.items() if holds_entity_tags(values)]
    types = {number: {value[2:] for value in columns[number]} - {""} for number in entities}
    named = [number for number in entities if not types[number] or not types[number] <= _CHUNKS]
    if entities:
        return [number for number in named if types[number]] or named or entities
    if len(columns) == 1:
        return list(columns)
    return [number for number, values in columns.items() if _may_be_tags(values, words)]


def _may_be_tags(values: Sequence[str], words: Sequence[str]) -> bool:
    """Return False for placeholders, offsets, lemmas, or a value that every line has."""
    unlike = sum(
        value in _PLACEHOLDERS or value.isdecimal() or value.lower()[:3] == word.lower()[:3]
        for value, word in zip(values, words, strict=True)
    )
    return 2 * unlike < len(values) and (len(set(values)) > 1 or len(values) == 1)


def comes_before_words(first: Sequence[str], last: Sequence[str]) -> bool:
    """Return True if the first column holds the tags, and the last the words."""
    if holds_entity_tags(first) or holds_entity_tags(last):
        return not holds_entity_tags(last)
    are_capitals = [sum(map(str.isupper, column)) > 0.7 * len(column) for column in (first, last)]
    return are_capitals == [True, False] and len(set(first)) < len(set(last))


def spellings(sentences: Sequence[tuple[str, Sequence[str]]], reading: Reading) -> dict[str, str]:
    """Map the entity tags that are spelt otherwise to the form `B-PER`. Each sentence comes with its place."""
    counts = Counter(tag for _, tags in sentences for tag in tags)
    parts = {
        tag: ((match[1] or match[4]).upper(), match[2] or match[3])
        for tag in counts
        if (match := _ENTITY_TAG.fullmatch(tag))
    }
    plain = [tag for tag in counts if tag not in parts and tag not in _OUTSIDE]
    are_mostly_plain = sum(counts[tag] for tag in parts) <= sum(counts[tag] for tag in plain)
    if are_mostly_plain or not any(role in "BI" for role, _ in parts.values()):
        if "O" in counts and any(len(tag) > 1 and not tag.isdecimal() for tag in plain):
            reading.notice("the tags have no B- or I-, so words are scored and not entities")
        return {}
    if plain:
        place = next(place for place, tags in sentences if plain[0] in tags)
        raise UserError(
            f"{place}: `{plain[0][:40]}` is not an entity tag, as the other tags are. "
            "Write it with B- or I- before it, or as O."
        )
    kinds: Counter[str] = Counter()
    for tag, (_, kind) in parts.items():
        kinds[kind] += counts[tag]
    usual = {kind.casefold(): kind for kind in sorted(kinds, key=lambda kind: (kind.isupper(), kinds[kind]))}
    spelt = {tag: f"{role}-{usual[kind.casefold()]}" for tag, (role, kind) in parts.items()}
    changed = {tag: new for tag, new in (spelt | dict.fromkeys(_OUTSIDE & counts.keys(), "O")).items() if tag != new}
    if changed:
        shown = ", ".join(f"`{tag}` as `{new}`" for tag, new in sorted(changed.items())[:4])
        reading.notice(f"some tags are read in their usual spelling: {shown}")
    return changed
