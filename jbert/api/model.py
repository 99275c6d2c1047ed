"""A loaded model: what notebooks and the commands call. docs/python.md is its manual."""

import dataclasses
import functools
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jbert import sharding
from jbert.api.judge import ModelJudge
from jbert.api.masks import Guess, MaskFiller
from jbert.api.predictor import Predictor, decide
from jbert.api.vectors import POOLINGS, Layers, Span, Vectors, pieces_in, to_mix
from jbert.api.weights import Weights
from jbert.config import MeshConfig
from jbert.config.sections import Precision
from jbert.data.sequences import Shape, Tokens, join, to_batch
from jbert.errors import UserError
from jbert.files import to_path
from jbert.model.encoder import Encoder
from jbert.progress import Progress, logging_shown
from jbert.tasks import TASKS
from jbert.tasks.labels import softmax
from jbert.training.inference import Runner
from jbert.types import Params

Item = TypeVar("Item")
Use = tuple[str, Span | str]  # a text, and a word in it

CHUNK = 2048  # inputs that are packed together, which bounds the memory


class Attention(NamedTuple):
    pieces: list[str]
    weights: np.ndarray  # [layers, heads, from, to]


class Model:
    def __init__(self, weights: Weights, precision: Precision | None = None) -> None:
        self._weights, self.tokenizer, self.labels = weights, weights.tokenizer, weights.finetune.labels
        self._mesh = sharding.make_mesh(MeshConfig(), jax.local_devices())
        # By default in float32 everywhere, so that a text's vector does not depend on the machine or its neighbours.
        scan = jax.default_backend() != "cpu"
        plain = dataclasses.replace(
            weights.network.config, precision=precision or "float32", remat="off", attention="xla", scan=scan
        )
        self.module = weights.network.clone(config=plain)
        self._judge = ModelJudge(weights.name, self.module, self.tokenizer, self._mesh)
        self.params = weights.params
        self._vectors = Vectors(self.module, self.tokenizer, self._mesh)

    def __repr__(self) -> str:
        config, heads = self.module.config, ", ".join(name for name, _ in self.module.heads)
        return (
            f"<jbert.Model {self._weights.name}: {config.layers} layers of {config.hidden}; heads: {heads or 'none'}>"
        )

    @property
    def params(self) -> Params:
        return self._params

    @params.setter
    def params(self, params: Params) -> None:
        self._params = self._judge.params = jax.device_put(params, sharding.replicated(self._mesh))
        self._weights = self._weights._replace(params=self._params)

    def embed(
        self,
        texts: str | Iterable[str],
        layer: Layers = -1,
        pooling: str = "mean",
        spans: Span | str | Sequence[Span | str] | None = None,
    ) -> Any:
        """An array of [texts, hidden]; with pooling="none", a list of [pieces, hidden]. One text gives one of them."""
        if isinstance(texts, str):
            return self.embed([texts], layer, pooling, None if spans is None else [spans])[0]  # type: ignore[list-item]
        texts = _texts(texts)
        if pooling not in POOLINGS or (pooling == "cls" and spans is not None):
            raise UserError(f"pooling cannot be {pooling!r} here. Choose from: mean, max, none, or without spans, cls.")
        words: list[Any] = [spans] * len(texts) if spans is None or isinstance(spans, str) else list(spans)
        if len(words) != len(texts):
            raise UserError(f"There are {len(texts):,} texts and {len(words):,} spans. Give one span for each text.")
        mix, pool = to_mix(layer, self.module.config.layers), POOLINGS[pooling]

        def embed_some(numbers: list[int]) -> list[np.ndarray]:
            some = [texts[number] for number in numbers]
            if spans is None:
                return self._vectors(self.params, self.tokenizer.ids_of(some), mix, lambda _, vectors: pool(vectors))
            ids, offsets = zip(*self.tokenizer.pieces_of(some), strict=True)
            chosen = [pieces_in(words[n], texts[n], own, f"Text {n}") for n, own in zip(numbers, offsets, strict=True)]
            return self._vectors(self.params, ids, mix, lambda text, vectors: pool(vectors[chosen[text]]))

        found = _in_chunks("Embedding", range(len(texts)), embed_some)
        return found if pooling == "none" else np.array(found, np.float32).reshape(-1, self.module.config.hidden)

    def sense_similarity(self, first: Use, second: Use, layer: Layers = -1) -> float:
        """The cosine between two uses of a word."""
        one, other = self._directions([first, second], layer)
        return float(one @ other)

    def label_senses(
        self,
        uses: Sequence[Use],
        examples: Sequence[tuple[str, Span | str, str]],
        neighbours: int = 1,
        layer: Layers = -1,
    ) -> list[str]:
        """For each use, the commonest label among its nearest examples. A tie goes to the nearer."""
        if not 1 <= neighbours <= len(examples):
            raise UserError(f"{neighbours} neighbour(s) cannot be found among {len(examples)} examples. Give more.")
        similarities = self._directions(uses, layer) @ self._directions([each[:2] for each in examples], layer).T
        nearest = np.argsort(-similarities, axis=1, kind="stable")[:, :neighbours]
        return [Counter(examples[index][2] for index in row).most_common(1)[0][0] for row in nearest]

    def fill_mask(self, texts: str | Iterable[str], top: int = 5) -> Any:
        """A text's best guesses, or a list of them for each [MASK] if it has several. A list of texts gives a list."""
        if isinstance(texts, str):
            return self.fill_mask([texts], top)[0]
        found: list[list[list[Guess]]] = _in_chunks(
            "Filling masks", _numbered(_texts(texts)), lambda some: self._mask_filler(self.params, some, top)
        )
        return [masks[0] if len(masks) == 1 else masks for masks in found]

    def next_sentence_probability(self, first: str, second: str) -> float:
        ((_, logits),) = self._next_sentence(self.params, [self._one_sequence(first, second)])
        return float(softmax(logits)[0, 0])

    def attention(self, text: str, pair: str | None = None) -> Attention:
        tokens = self._one_sequence(text, pair)
        count = len(tokens.ids)
        batch = to_batch([[tokens]], Shape(1, max(2 ** (count - 1).bit_length(), 32), 1), "")
        weights = np.asarray(self._attention(self.params, batch))[:, 0, :, :count, :count]
        return Attention([self.tokenizer.pieces[index] for index in tokens.ids], weights)

    def predict(self, inputs: Any) -> Any:
        """A dict for one input, or a list of them for a list. A model that is not fine-tuned fills masks."""
        if not self._weights.finetune.task:
            return self.fill_mask(inputs)
        if isinstance(inputs, str | tuple | dict):
            return self.predict([inputs])[0]
        task = self._predictor.task
        examples = [task.example(given, place) for place, given in _numbered(inputs)]
        found = _in_chunks(
            "Predicting", examples, lambda some: decide(task, some, [self._predictor(self.params, some)])
        )
        with logging_shown():
            task.tell_notes()
        return found

    def export(self, output: str | os.PathLike[str], format: str = "hf") -> None:
        from jbert.api.export import export

        with logging_shown():
            export(self._weights._replace(params=jax.device_get(self.params)), to_path(output), format)

    def _directions(self, uses: Sequence[Use], layer: Layers) -> np.ndarray:
        vectors = self.embed([text for text, _ in uses], layer, spans=[span for _, span in uses])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def _one_sequence(self, text: str, pair: str | None) -> Tokens:
        tokens = join(self.tokenizer, *self.tokenizer.ids_of(_texts([text] if pair is None else [text, pair])))
        if len(tokens.ids) > (limit := self.module.config.max_positions):
            raise UserError(f"That is {len(tokens.ids):,} pieces, and the model reads {limit} at once. Shorten it.")
        return tokens

    def _head_runner(self, head: str, purpose: str) -> Runner:
        if head not in dict(self.module.heads):
            raise UserError(
                f"{self._weights.name} has no {head.upper()} head, so it cannot {purpose}. Pass one that has."
            )
        return Runner(
            lambda params, batch: self.module.logits(params, batch)[head],
            head,
            self._mesh,
            self.module.config.max_positions,
        )

    @functools.cached_property
    def _mask_filler(self) -> MaskFiller:
        return MaskFiller(self._head_runner("mlm", "fill masks"), self.tokenizer, self.module.config.max_positions)

    @functools.cached_property
    def _next_sentence(self) -> Runner:
        return self._head_runner("nsp", "judge a next sentence")

    @functools.cached_property
    def _attention(self) -> Callable[..., jax.Array]:
        encoder: Any = Encoder(self.module.config, self.module.vocab_size)
        return jax.jit(
            lambda params, batch: (
                encoder.apply(
                    {"params": params["encoder"]}, batch, None, self.module.global_tokens(batch), with_weights=True
                ).attention
            )
        )

    @functools.cached_property
    def _predictor(self) -> Predictor:
        finetune = self._weights.finetune
        task = TASKS[str(finetune.task)](self.module.config, finetune, self.tokenizer, self._weights.seq_len)
        task.network = self.module
        return Predictor(task, self._mesh)


def _numbered(inputs: Iterable[Item]) -> list[tuple[str, Item]]:
    return [(f"Input {number}", given) for number, given in enumerate(inputs)]


def _texts(texts: Iterable[str]) -> list[str]:
    listed = list(texts)
    for place, text in _numbered(listed):
        if not isinstance(text, str):
            raise UserError(f"{place} is {repr(text)[:60]}, which is not text. Drop it, or pass an empty text.")
    return listed


def chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, CHUNK)), [])


def _in_chunks(label: str, items: Sequence[Item], work: Callable[[list[Item]], list[Any]]) -> list[Any]:
    if len(items) <= CHUNK:
        return work(list(items)) if items else []
    results = []
    with Progress(label, len(items)) as progress:
        for some in chunks(items):
            results += work(some)
            progress.advance(len(some), f"{len(results):,}/{len(items):,}")
    return results
