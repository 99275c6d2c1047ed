"""Vectors of texts: contextual ones for tokens and spans, and sentence vectors for queries and documents."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import regex

from jbert.config.recipe import DOCUMENT, QUERY, Recipe
from jbert.data.rows.sequences import TokenSequence, join, windows
from jbert.errors import UserError
from jbert.inference.chunks import in_chunks
from jbert.inference.placed import PlacedModel
from jbert.models.batching import BatchRunner
from jbert.models.sentence_vectors import TextEncoder
from jbert.scoring.nearest import Scorer, vector_scorer
from jbert.types import Batch, Params

log = logging.getLogger(__name__)

Layers = int | Sequence[int] | Mapping[int, float]
Mix = tuple[tuple[int, float], ...]  # layers from 0, the embeddings, each with its weight
Span = tuple[int, int]

POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda vectors: vectors.mean(axis=0),
    "max": lambda vectors: vectors.max(axis=0),
    "cls": lambda vectors: vectors[0].copy(),
    "last": lambda vectors: vectors[-1].copy(),
    "none": np.array,
}


def to_mix(layer: Layers, depth: int) -> Mix:
    """Return the weighted layers for one layer, for the mean of several, or for a mapping to weights."""
    if not isinstance(layer, Mapping):
        layers = list(layer) if isinstance(layer, Sequence) else [layer]
        layer = {number: layers.count(number) / len(layers) for number in layers}
    if not layer or not all(isinstance(n, int | np.integer) and -depth - 1 <= n <= depth for n in layer):
        raise UserError(
            f"The model has no layer {', '.join(map(str, layer))}. "
            f"Choose from 0, the embeddings, to {depth}, or count back from -1."
        )
    return tuple((int(number) % (depth + 1), float(weight)) for number, weight in layer.items())


class Vectors:
    """Contextual vectors of texts of any length."""

    def __init__(self, model: PlacedModel, merge: Callable[[Any], Any] = sum) -> None:
        """`merge` makes one array of a mix's weighted layers."""
        self._model, self._merge = model, merge
        self._runner = functools.cache(self._new_runner)

    def __call__(
        self, texts: Sequence[Sequence[int]], mix: Mix, reduce: Callable[[int, np.ndarray], np.ndarray]
    ) -> list[np.ndarray]:
        """Return what `reduce` makes of each text's number and its vectors, which include those of [CLS] and [SEP].

        A text past the length limit is read in windows that overlap by half. A token takes its vector from the one
        in which it has the most context, and [CLS] and [SEP] the mean over all.
        """
        frame = self._model.tokenizer.frame
        room, before = frame.room(self._model.network.architecture.max_positions), len(frame.before)
        layouts = [windows(len(ids), room, room // 2) for ids in texts]
        sequences: list[TokenSequence] = []
        owners = [(text, place) for text, layout in enumerate(layouts) for place in range(len(layout))]
        for ids, layout in zip(texts, layouts, strict=True):
            joined = (join(self._model.tokenizer, ids[start:stop]) for start, stop, _ in layout)
            sequences += [tokens._replace(at=np.arange(len(tokens.ids))) for tokens in joined]

        results: list[Any] = [None] * len(texts)
        parts: dict[int, dict[int, np.ndarray]] = {}
        for number, vectors in self._runner(mix)(self._model.params, sequences):
            text, place = owners[number]
            parts.setdefault(text, {})[place] = vectors
            if len(parts[text]) < len(layouts[text]):
                continue
            by_window = [values for _, values in sorted(parts.pop(text).items(), key=lambda item: item[0])]
            if len(by_window) > 1:
                first = np.mean([values[:before] for values in by_window], axis=0)
                last = np.mean([values[len(values) - len(frame.after) :] for values in by_window], axis=0)
                middle = (
                    values[before + kept.start - start : before + kept.stop - start]
                    for values, (start, _, kept) in zip(by_window, layouts[text], strict=True)
                )
                vectors = np.vstack([first, *middle, last])
            results[text] = reduce(text, vectors)
        return results

    def pooled(self, texts: Sequence[str], mix: Mix, pooling: str) -> list[np.ndarray]:
        if pooling == "cls" and self._model.network.architecture.pooling == "last":
            raise UserError(f"{self._model.name} sums up a text at its last token, and not its first. Pool by `last`.")
        return self(self._model.tokenizer.ids_of(texts), mix, lambda _, vectors: POOLINGS[pooling](vectors))

    def _new_runner(self, mix: Mix) -> BatchRunner:
        top, network = max(layer for layer, _ in mix), self._model.network

        def forward(params: Params, batch: Batch) -> Any:
            """Every position is a target, in order, so the outputs are already in their slots."""
            hidden, layers, *_ = network.encode(params, batch.tokens, depth=max(top, 1), all_layers=True)
            assert layers is not None
            return self._merge([weight * (hidden if layer == top > 0 else layers[layer]) for layer, weight in mix])

        return self._model.runner(forward, "vectors")


def tokens_in(span: Span | str, text: str, offsets: np.ndarray, place: str) -> np.ndarray:
    """Return the numbers of the tokens that overlap a span of characters or a word's first occurrence."""
    if isinstance(span, str):
        match = regex.search(rf"(?<!\w){regex.escape(span)}(?!\w)", text, regex.IGNORECASE)
        match = match or regex.search(regex.escape(span), text, regex.IGNORECASE)
        if not match:
            raise UserError(f"{place} does not hold `{span}`. Give the word as it stands there, or its (start, end).")
    start, end = match.span() if isinstance(span, str) else span
    numbers = np.flatnonzero((offsets[:, 0] < end) & (offsets[:, 1] > start))
    if not 0 <= start < end <= len(text) or not len(numbers):
        raise UserError(f"{place} has no word from character {start} to {end}. Give a span such as text[start:end].")
    return numbers


class SentenceEncoder:
    """Turns texts into the vectors that sentence-transformers would give."""

    def __init__(self, model: PlacedModel) -> None:
        weights, self._model = model.weights, model
        if weights.finetune.task and weights.inputs.get("pairs") and not weights.recipe:
            raise UserError(
                f"{model.name} reads two texts together, and has no vector for one. "
                "Pass an embedding model; to reorder that one's results, pass this as --rerank."
            )
        if not weights.recipe:
            log.warning(
                f"{model.name} was not trained for sentence vectors, so it gets the mean of its tokens', which is "
                "poor for search. `jbert train --config=finetune/embed` trains it."
            )
        self.recipe = (weights.recipe or Recipe(model.network.architecture.max_positions)).followed(model.name)
        self._encoder = TextEncoder(model.network, self.recipe, model.tokenizer, model.mesh)

    def prompt(self, role: str | None, override: str | None = None) -> str:
        prompt = self.recipe.prompt(role)
        others = [name for name in ("passage", "corpus") if self.recipe.prompts.get(name)]
        if role == DOCUMENT and not prompt and override is None and others:
            log.warning(
                f"{self._model.name} has no prompt for documents, and as in sentence-transformers its `{others[0]}` "
                f"prompt is not used for them. To use it, pass {self.recipe.prompts[others[0]]!r} as their prompt."
            )
        return prompt if override is None else override

    def width(self, size: int | None = None) -> int:
        if size is not None and not (isinstance(size, int) and 0 < size <= self._encoder.width):
            raise UserError(f"The model's vectors have {self._encoder.width} numbers. Pass a size from 1 to that.")
        return size or self._encoder.width

    def __call__(self, texts: Sequence[str], prompt: str, size: int | None = None) -> np.ndarray:
        """Return a vector for each text. With a `size`, each is cut to that and scaled to length 1."""
        width, params = self.width(size), self._model.weights.companions | self._model.params
        rows = in_chunks("Encoding", texts, lambda chunk: list(self._encoder(params, chunk, prompt)[:, :width]))
        vectors = np.array(rows, np.float32).reshape(len(texts), width)
        if not np.isfinite(vectors).all():
            raise UserError(f"{self._model.name} gives vectors that are not finite. Check its weights.")
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12) if size else vectors

    def scorer(
        self,
        queries: Sequence[str],
        query_prompt: str | None = None,
        document_prompt: str | None = None,
        size: int | None = None,
    ) -> Scorer:
        vectors, prompt = self(queries, self.prompt(QUERY, query_prompt), size), self.prompt(DOCUMENT, document_prompt)
        return vector_scorer(vectors, lambda texts: self(texts, prompt, size), self.recipe.similarity)

    def log_cuts(self) -> None:
        self._encoder.sequences.log_cuts()
