"""Scores for a tag per word, with entities counted as the CoNLL shared tasks count them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from jbert.scoring.classes import ClassRow, ratio, row_from_counts
from jbert.scoring.intervals import Resampled

Sentences = Sequence[Sequence[str]]

_ENTITY_TAG = re.compile(r"[BIMESLUbimeslu]-.+|[BIESLU]")


def uses_entities(tag_names: Iterable[str]) -> bool:
    """Whether the tags mark spans, as `B-PER` or a bare `B` does, and not single words, as `NOUN` does."""
    names = set(tag_names) - {"O", "o"}
    return all(map(_ENTITY_TAG.fullmatch, names)) and any(name == "B" or "-" in name for name in names)


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Each entity's type, start and stop, from IOB1, IOB2, IOBES, BMES or BILOU. A stray inner tag opens an entity."""
    found: list[tuple[str, int, int]] = []
    open_type = None
    for place, tag in enumerate(tags):
        if not _ENTITY_TAG.fullmatch(tag):
            open_type = None
            continue
        role, kind = tag[0].upper(), tag[2:]
        start = found.pop()[1] if kind == open_type and role in "IMEL" else place
        found.append((kind, start, place + 1))
        open_type = kind if role in "BIM" else None
    return found


def to_iob2(tags: Sequence[str]) -> tuple[str, ...]:
    """The same entities, each opening with B and going on with I. Other tags stay as they are."""
    converted = list(tags)
    for _, start, stop in entities(tags):
        for place in range(start, stop):
            converted[place] = ("B" if place == start else "I") + tags[place][1:]
    return tuple(converted)


def tag_scores(truth: Sentences, predicted: Sentences) -> dict[str, float]:
    """Accuracy over the tags as given and, for entity tags, micro-averaged scores over whole entities."""
    return dict(resampled_tag_scores(truth, predicted)(np.arange(len(truth))))


def resampled_tag_scores(truth: Sentences, predicted: Sentences) -> Resampled:
    has_entities, counts = uses_entities(tag for side in (truth, predicted) for tags in side for tag in tags), []
    for true, chosen in zip(truth, predicted, strict=True):
        wanted, found = (set(entities(tags)) if has_entities else set() for tags in (true, chosen))
        same = sum(one == other for one, other in zip(true, chosen, strict=True))
        counts.append((same, len(true), len(wanted & found), len(found), len(wanted)))
    table = np.array(counts, np.int64).reshape(-1, 5)

    def scores(rows: np.ndarray) -> dict[str, float]:
        same, words, *entity_counts = table[rows].sum(axis=0).tolist()
        total = row_from_counts("", *entity_counts)
        of_entities = {"precision": total.precision, "recall": total.recall, "f1": total.f1}
        return {"accuracy": ratio(same, words)} | (of_entities if has_entities else {})

    return scores


def tag_rows(truth: Sentences, predicted: Sentences) -> list[ClassRow]:
    """A row for each entity type, or else for each tag, in order of name."""
    pairs = _word_pairs(truth, predicted)
    if uses_entities(tag for pair in pairs for tag in pair):
        right, chosen, true = _entity_counts(truth, predicted)
    else:
        right = Counter(tag for tag, predicted in pairs if tag == predicted)
        chosen, true = Counter(predicted for _, predicted in pairs), Counter(tag for tag, _ in pairs)
    return [row_from_counts(name, right[name], chosen[name], true[name]) for name in sorted(true | chosen)]


def _word_pairs(truth: Sentences, predicted: Sentences) -> list[tuple[str, str]]:
    return [pair for sides in zip(truth, predicted, strict=True) for pair in zip(*sides, strict=True)]


def _entity_counts(truth: Sentences, predicted: Sentences) -> list[Counter[str]]:
    """The right, the predicted and the true entities, by type."""
    true, chosen = (
        {(number, *entity) for number, tags in enumerate(side) for entity in entities(tags)}
        for side in (truth, predicted)
    )
    return [Counter(kind for _, kind, _, _ in found) for found in (true & chosen, chosen, true)]
