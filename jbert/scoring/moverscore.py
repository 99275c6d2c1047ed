"""MoverScore: the least work that moves one text's weighted word vectors onto the other's, by POT's exact solver."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from jbert.errors import UserError, check_extra
from jbert.scoring.model import Encoded, ScoringModel, TokenWeights, best_of_references, measure_pairs, pairs_of
from jbert.scoring.scores import Scores
from jbert.scoring.texts import reference_count
from jbert.tokenizer import Tokenizer

Cloud = tuple[np.ndarray, np.ndarray]  # vectors, and the mass of each

_NAMES = ("moverscore", "moverscore_bigrams")
_TOP_LAYERS = 5
_MOST_CELLS = 10**8
_MOST_STEPS = 2**31 - 1  # POT's default stops short of the optimum on long texts


def moverscores(
    systems: Sequence[Sequence[str]], groups: Sequence[Sequence[str]], model: ScoringModel, idf: bool
) -> list[Scores]:
    check_extra("ot", "metrics", "MoverScore")
    weights, first_tokens = TokenWeights(model.tokenizer, groups, idf), _word_finder(model.tokenizer)
    layers = list(range(1, model.layers + 1))[-_TOP_LAYERS:]

    def clouds(text: Encoded) -> tuple[Cloud, Cloud]:
        kept = first_tokens(text.ids)
        stack, masses = text.vectors[:, kept + 1], weights.shares(text.ids[kept])
        weighted = np.hstack([stack.min(0), stack.mean(0), stack.max(0)]) * masses[:, None]
        if len(kept) == 1:
            return (weighted, masses), (weighted, masses)
        return (weighted, masses), (weighted[:-1] + weighted[1:], masses[:-1] + masses[1:])

    def measure(candidate: Encoded, reference: Encoded) -> np.ndarray:
        if not len(candidate.ids) or not len(reference.ids):
            return np.zeros(len(_NAMES))
        if len(candidate.ids) * len(reference.ids) > _MOST_CELLS:
            raise UserError(
                f"Texts of {len(candidate.ids):,} and {len(reference.ids):,} pieces are too long for MoverScore. "
                "Split them into shorter segments, or use bertscore."
            )
        return 1 - np.array(list(map(_distance, clouds(candidate), clouds(reference))))

    by_pair = measure_pairs(model, pairs_of(systems, groups), layers, measure)
    settings = {
        "metric": "moverscore",
        "references": reference_count(groups),
        "model": model.name,
        "layers": layers,
        "idf": weights.idf,
    }
    return [Scores(settings, _NAMES, best_of_references(by_pair, texts, groups)) for texts in systems]


def _word_finder(tokenizer: Tokenizer) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that finds each word's first token. It leaves out punctuation, unless there is nothing else."""

    @functools.cache
    def is_spelt(index: int) -> bool:
        return any(map(str.isalnum, tokenizer.decode([index])))

    def first_tokens(ids: np.ndarray) -> np.ndarray:
        spelt = np.array([is_spelt(index) for index in ids.tolist()])
        starts = spelt & (tokenizer.starts_word[ids] | ~np.r_[False, spelt[:-1]])
        return np.flatnonzero(starts) if starts.any() else np.arange(len(ids))

    return first_tokens


def _distance(first: Cloud, second: Cloud) -> float:
    import ot

    (sources, source_masses), (targets, target_masses) = _normalized(*first), _normalized(*second)
    costs = np.sqrt(np.maximum(2 - 2 * sources @ targets.T, 0))
    return float(ot.emd2(source_masses, target_masses, costs, numItermax=_MOST_STEPS))


def _normalized(vectors: np.ndarray, masses: np.ndarray) -> Cloud:
    vectors, masses = vectors[masses > 0], masses[masses > 0]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True), masses / masses.sum()
