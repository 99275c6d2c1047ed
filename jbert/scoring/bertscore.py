"""BERTScore: each token is matched with the most similar token of the other text."""

import bisect
import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jbert.errors import UserError
from jbert.scoring.idf import TokenWeights
from jbert.scoring.model import Encoded, Pair, ScoringModel, best_of_references, measure_pairs, pairs_of
from jbert.scoring.rouge import PARTS
from jbert.scoring.scores import Scores
from jbert.scoring.texts import reference_count

Baseline = Iterable[str] | Mapping[str, float]  # a corpus, or the scores that one gave

_BASELINE_TEXTS = 1000
_CELLS_AT_ONCE = 2**24  # two books' similarities would not fit in memory


def bertscores(
    systems: Sequence[Sequence[str]],
    groups: Sequence[Sequence[str]],
    model: ScoringModel,
    layers: Sequence[int],
    idf: bool,
    baseline: Baseline | None,
) -> list[list[Scores]]:
    """Return each system's scores at each layer."""
    weights = TokenWeights(model.tokenizer, groups, idf)
    floors, unrelated = np.zeros((len(layers), len(PARTS))), []
    if isinstance(baseline, Mapping):
        floors += _given_baseline(baseline)
    elif baseline is not None:
        unrelated = _unrelated_pairs(baseline)
    by_pair = measure_pairs(model, [*unrelated, *pairs_of(systems, groups)], layers, functools.partial(_match, weights))
    if unrelated:
        floors = np.mean([by_pair[pair] for pair in unrelated], axis=0)
    if floors.max() > 1 - 1e-6:
        raise UserError("The baseline is 1, which leaves nothing to rescale. Pass a corpus of texts that differ.")

    def settings(layer: int, floor: np.ndarray) -> dict[str, Any]:
        return {
            "metric": "bertscore",
            "references": reference_count(groups),
            "model": model.name,
            "layer": layer,
            "idf": weights.idf,
            "baseline": None if baseline is None else dict(zip(PARTS, floor.tolist(), strict=True)),
        }

    rescaled = ((best_of_references(by_pair, texts, groups) - floors) / (1 - floors) for texts in systems)
    return [
        [Scores(settings(layer, floors[place]), PARTS, table[:, place]) for place, layer in enumerate(layers)]
        for table in rescaled
    ]


def _match(weights: TokenWeights, candidate: Encoded, reference: Encoded) -> np.ndarray:
    """Return [layers, PARTS]. As in bert-score, special tokens weigh nothing, but can be another token's best match."""
    layers, count, _ = reference.vectors.shape
    if not len(candidate.ids) or not len(reference.ids):
        return np.zeros((layers, len(PARTS)))
    rows, columns, step = [], np.full((layers, count), -1.0), max(_CELLS_AT_ONCE // (layers * count), 1)
    for first in range(0, candidate.vectors.shape[1], step):
        cosines = candidate.vectors[:, first : first + step] @ reference.vectors.mT
        rows.append(cosines.max(2))
        columns = np.maximum(columns, cosines.max(1))
    precision = np.minimum(np.hstack(rows)[:, 1:-1] @ weights.shares(candidate.ids), 1)
    recall = np.minimum(columns[:, 1:-1] @ weights.shares(reference.ids), 1)
    product = precision * recall
    f1 = np.divide(2 * product, precision + recall, out=np.zeros(layers), where=product > 0)
    return np.column_stack([precision, recall, f1])


def _given_baseline(baseline: Mapping[str, float]) -> list[float]:
    if not all(isinstance(baseline.get(part), float | int | np.floating) for part in PARTS):
        raise UserError(f"The baseline {baseline} lacks a number. Give one for each of: {', '.join(PARTS)}.")
    return [baseline[part] for part in PARTS]


def _unrelated_pairs(corpus: Iterable[str]) -> list[Pair]:
    """Pair up the texts with the smallest hashes, a sample that the corpus's order and repeats do not change."""
    sample: list[tuple[bytes, str]] = []
    for text in [corpus] if isinstance(corpus, str) else corpus:
        entry = hashlib.blake2b(text.strip().encode(), digest_size=8).digest(), text.strip()
        place = bisect.bisect_left(sample, entry)
        if entry[1] and sample[place : place + 1] != [entry]:
            sample.insert(place, entry)
            del sample[_BASELINE_TEXTS:]
    if len(sample) < 2:
        raise UserError(f"The baseline has {len(sample)} distinct text(s). Pass the sentences of a corpus.")
    return [(sample[place - 1][1], text) for place, (_, text) in enumerate(sample)]
