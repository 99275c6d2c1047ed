"""What the metrics ask of a model, how pairs of texts go through one in bounded memory, and how tokens are weighted."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jbert.progress import Progress
from jbert.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Pair = tuple[str, str]  # a candidate and a reference

_TOKENS_AT_ONCE, _FLOATS_AT_ONCE = 2**16, 2**26
_BYTES_IN_A_TOKEN = 4  # roughly, in any script

_TEXTS_AT_ONCE = 2048


class ScoringModel(Protocol):
    """The interface that a model needs for the metrics that use one."""

    name: str
    tokenizer: Tokenizer
    layers: int
    hidden: int
    is_decoder: bool

    @property
    def given_tokens(self) -> int:
        """The number of tokens at a text's start that are not predicted, as nothing comes before them."""

    def vectors(self, texts: Sequence[Sequence[int]], layers: Sequence[int]) -> list[np.ndarray]:
        """Return each text's unit vectors as [layers, tokens, hidden], with the special token at each end."""

    def log_likelihoods(self, texts: Sequence[Sequence[int]]) -> np.ndarray:
        """Return each text's summed log probabilities, each token's given those before it, or given all others."""


class Encoded(NamedTuple):
    """A text's tokens and their vectors."""

    ids: np.ndarray  # without the special token at each end
    vectors: np.ndarray  # [layers, tokens, hidden], with the special tokens


def pairs_of(systems: Sequence[Sequence[str]], groups: Sequence[Sequence[str]]) -> Iterator[Pair]:
    for texts in systems:
        for text, group in zip(texts, groups, strict=True):
            yield from ((text, reference) for reference in group)


def best_of_references(by_pair: dict[Pair, Any], texts: Sequence[str], groups: Sequence[Sequence[str]]) -> np.ndarray:
    """Return, for each segment, the best value of each score over its references."""
    rows = zip(texts, groups, strict=True)
    return np.array([np.max([by_pair[text, reference] for reference in group], axis=0) for text, group in rows])


def measure_pairs(
    model: ScoringModel, pairs: Iterable[Pair], layers: Sequence[int], measure: Callable[[Encoded, Encoded], np.ndarray]
) -> dict[Pair, np.ndarray]:
    """Measure every pair. Each distinct text is encoded once, and its vectors are dropped after its last pair."""
    by_reference: dict[str, list[str]] = {}
    for candidate, reference in dict.fromkeys(pairs):
        by_reference.setdefault(reference, []).append(candidate)
    ordered = [(candidate, reference) for reference, candidates in by_reference.items() for candidate in candidates]
    uses = Counter(text for pair in ordered for text in pair)
    max_tokens = min(_TOKENS_AT_ONCE, _FLOATS_AT_ONCE // (len(layers) * model.hidden))
    by_pair: dict[Pair, np.ndarray] = {}
    encoded: dict[str, Encoded] = {}
    unreadable = 0
    with Progress("Scoring", len(ordered)) as progress:
        for chunk in _in_chunks(ordered, max_tokens):
            new = list(dict.fromkeys(text for pair in chunk for text in pair if text not in encoded))
            encoded.update(zip(new, encode(model, new, layers), strict=True))
            unreadable += sum(bool(text) and not len(encoded[text].ids) for text in new)
            for pair in chunk:
                by_pair[pair] = measure(encoded[pair[0]], encoded[pair[1]])
                for text in pair:
                    uses[text] -= 1
                    if not uses[text]:
                        del encoded[text]
            if len(chunk) < len(ordered):
                progress.advance(len(chunk), f"{len(by_pair):,}/{len(ordered):,} pairs")
    if unreadable:
        log.warning(
            f"{unreadable:,} text(s) have nothing that the model reads, such as control characters, and score 0."
        )
    return by_pair


def encode(model: ScoringModel, texts: Sequence[str], layers: Sequence[int]) -> list[Encoded]:
    ids = model.tokenizer.ids_of(texts)
    vectors = model.vectors(ids, layers)
    return [Encoded(np.array(text_ids, np.int64), values) for text_ids, values in zip(ids, vectors, strict=True)]


def _in_chunks(pairs: Sequence[Pair], max_tokens: int) -> Iterator[list[Pair]]:
    chunk: list[Pair] = []
    tokens = 0
    for pair in pairs:
        chunk.append(pair)
        tokens += sum(len(text.encode()) // _BYTES_IN_A_TOKEN + 2 for text in pair)
        if tokens >= max_tokens:
            yield chunk
            chunk, tokens = [], 0
    if chunk:
        yield chunk


class TokenWeights:
    """Equal weights, or each token's inverse document frequency among the references."""

    def __init__(self, tokenizer: Tokenizer, groups: Sequence[Sequence[str]], idf: bool) -> None:
        references = [reference for group in groups for reference in group]
        self.idf, self._weights, self._warned = idf and len(set(references)) > 1, np.ones(tokenizer.size), False
        if self.idf:
            frequencies = np.zeros(tokenizer.size)
            for first in range(0, len(references), _TEXTS_AT_ONCE):
                for ids in tokenizer.ids_of(references[first : first + _TEXTS_AT_ONCE]):
                    frequencies[ids] += 1  # once, however often an id is listed
            self._weights = np.log((len(references) + 1) / (frequencies + 1))
        elif idf:
            log.warning("idf needs several different references, and there is one, so every piece weighs the same.")
        self._weights[[tokenizer.cls_id, tokenizer.sep_id]] = 0

    def shares(self, ids: np.ndarray) -> np.ndarray:
        """Return the weights of a text's tokens, scaled to sum to 1."""
        weights = self._weights[ids]
        if weights.any():
            return weights / weights.sum()
        if self.idf and not self._warned:
            self._warned = True
            log.warning(
                "Some texts have only pieces that are in every reference, whose idf is 0. Those weigh the same."
            )
        return np.full(len(ids), 1 / len(ids))
