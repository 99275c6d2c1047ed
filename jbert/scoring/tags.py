"""Scores for a tag per word, with entities counted as the CoNLL shared tasks count them."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from jbert.scoring.classes import ClassRow, ratio, row_from_counts
from jbert.scoring.intervals import Resampled

Sentences = Sequence[Sequence[str]]

_ENTITY_TAG = re.compile(r"[BIMESLUbimeslu]-.+|[BIESLU]")


def uses_entities(tag_names: Iterable[str]) -> bool:
    """Return True if the tags mark spans, as `B-PER` or a bare `B` does, and not single words, as `NOUN` does."""
    names = set(tag_names) - {"O", "o"}
    return all(map(_ENTITY_TAG.fullmatch, names)) and any(name == "B" or "-" in name for name in names)


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Return each entity's type, start and stop, from IOB1, IOB2, IOBES, BMES or BILOU. A stray inner tag opens one."""
    spans: list[tuple[str, int, int]] = []
    open_type = None
    for place, tag in enumerate(tags):
        if not _ENTITY_TAG.fullmatch(tag):
            open_type = None
            continue
        role, kind = tag[0].upper(), tag[2:]
        start = spans.pop()[1] if kind == open_type and role in "IMEL" else place
        spans.append((kind, start, place + 1))
        open_type = kind if role in "BIM" else None
    return spans


def to_iob2(tags: Sequence[str]) -> tuple[str, ...]:
    """Return tags in which each entity opens with B and goes on with I. Other tags stay as they are."""
    converted = list(tags)
    for _, start, stop in entities(tags):
        for place in range(start, stop):
            converted[place] = ("B" if place == start else "I") + tags[place][1:]
    return tuple(converted)


def tag_scores(truth: Sentences, predicted: Sentences) -> dict[str, float]:
    """Return the accuracy over the tags and, for entity tags, micro-averaged scores over whole entities."""
    return dict(resampled_tag_scores(truth, predicted)(np.arange(len(truth))))


def resampled_tag_scores(truth: Sentences, predicted: Sentences) -> Resampled:
    has_entities, counts = uses_entities(tag for side in (truth, predicted) for tags in side for tag in tags), []
    for true, chosen in zip(truth, predicted, strict=True):
        gold, guessed = (set(entities(tags)) if has_entities else set() for tags in (true, chosen))
        same = sum(one == other for one, other in zip(true, chosen, strict=True))
        counts.append((same, len(true), len(gold & guessed), len(guessed), len(gold)))
    table = np.array(counts, np.int64).reshape(-1, 5)

    def scores(rows: np.ndarray) -> dict[str, float]:
        same, words, *entity_counts = table[rows].sum(axis=0).tolist()
        total = row_from_counts("", *entity_counts)
        of_entities = {"precision": total.precision, "recall": total.recall, "f1": total.f1}
        return {"accuracy": ratio(same, words)} | (of_entities if has_entities else {})

    return scores


def tag_rows(truth: Sentences, predicted: Sentences) -> list[ClassRow]:
    """Return a row for each entity type, or else for each tag, in order of name."""
    has_entities = uses_entities(tag for tags in (*truth, *predicted) for tag in tags)
    right, chosen, true = Counter[str](), Counter[str](), Counter[str]()
    for sides in zip(truth, predicted, strict=True):
        if len(sides[0]) != len(sides[1]):
            raise ValueError("A sentence's true and predicted tags differ in length.")
        gold, guessed = (set(entities(tags) if has_entities else zip(tags, itertools.count())) for tags in sides)
        for counts, spans in ((right, gold & guessed), (chosen, guessed), (true, gold)):
            counts.update(str(kind) for kind, *_ in spans)
    return [row_from_counts(name, right[name], chosen[name], true[name]) for name in sorted(true | chosen)]
