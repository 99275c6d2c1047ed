"""Sentence vectors for queries and documents."""

import logging
from collections.abc import Sequence

import numpy as np

from jbert.config.recipe import DOCUMENT, QUERY, Recipe
from jbert.errors import UserError
from jbert.inference.chunks import in_chunks
from jbert.inference.placed import PlacedModel
from jbert.models.sentence_vectors import TextEncoder
from jbert.scoring.nearest import Scorer, vector_scorer

log = logging.getLogger(__name__)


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
