"""A question to the span of a context that answers it, or to no answer."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbert.config import FinetuneConfig
from jbert.data.labelled import SpanExample, read_spans
from jbert.data.sequences import Tokens, Unit, Window, join, windows
from jbert.errors import UserError
from jbert.metrics.answers import answer_scores
from jbert.tasks.finetune import FinetuneTask, Prediction, Query, Scores, wrong_input
from jbert.tasks.labels import softmax
from jbert.types import Batch, DropoutKey

_LONGEST_QUESTION, _LONGEST_ANSWER = 64, 30  # pieces
_OVERLAP = 128  # of windows, where no step is set
_CANDIDATES = 20
_NO_ANSWER = (0, 0)


class _Passage(NamedTuple):
    offsets: np.ndarray  # [pieces, 2]: each piece's characters in the context
    windows: list[Window]
    sequences: list[Tokens]


class Span(FinetuneTask[SpanExample]):
    name = "span"
    read = staticmethod(read_spans)

    @staticmethod
    def example(given: Any, place: str) -> SpanExample:
        match given:
            case {"question": str(question), "context": str(context)}:
                return SpanExample(place, None, question, context, None)
        raise wrong_input(given, place, "a dict with a `question` and a `context`")

    @staticmethod
    def settle(config: FinetuneConfig, examples: Sequence[SpanExample]) -> FinetuneConfig:
        unanswerable = next((example for example in examples if not example.answers), None)
        if unanswerable and config.no_answer is False:
            raise UserError(f"{unanswerable.place}: the question has no answer. Pass --config.finetune.no_answer=true.")
        return dataclasses.replace(config, no_answer=bool(config.no_answer or unanswerable))

    @staticmethod
    def outputs(config: FinetuneConfig) -> int:
        return 2

    def metrics(self) -> tuple[str, ...]:
        return ("f1", "exact_match")

    def check(self, examples: Sequence[SpanExample]) -> None:
        what = "question(s) have no answer, which the model cannot say without finetune.no_answer or --task=squad2"
        self.note(what, 0 if self.config.no_answer else sum(not example.answers for example in examples))

    def units(self, examples: Sequence[SpanExample]) -> list[Unit]:
        """Every window. One that does not hold the whole answer points at its [CLS]."""
        units: list[Unit] = []
        for example, passage in zip(examples, self._passages(examples), strict=True):
            first, last = 0, -1
            if example.answers:
                text, start = example.answers[0]
                first = int(np.searchsorted(passage.offsets[:, 1], start, "right"))
                last = int(np.searchsorted(passage.offsets[:, 0], start + len(text))) - 1
            for window, tokens in zip(passage.windows, passage.sequences, strict=True):
                inside = window.start <= first <= last < window.stop
                targets = (np.array([[first, last]]) + tokens.second - window.start) * inside
                units.append([tokens._replace(targets=targets.astype(np.float32))])
        return units

    def forward(self, params: Any, batch: Batch, key: DropoutKey | None = None) -> jax.Array:
        """In training, a target stands for a whole window, so the logits are wanted at every position."""
        if not batch.targets[self.name].shape[-1]:
            return super().forward(params, batch, key)
        everywhere = jnp.broadcast_to(jnp.arange(batch.ids.shape[1]), batch.ids.shape)
        return super().forward(params, batch._replace(target_positions={self.name: everywhere}), key)

    def losses(self, logits: jax.Array, targets: jax.Array, batch: Batch) -> jax.Array:
        opening = batch.target_positions[self.name]
        own = jnp.take_along_axis(batch.segment_ids, opening, axis=1)[:, :, None] == batch.segment_ids[:, None, :]
        totals = jax.nn.logsumexp(jnp.where(own[..., None], logits[:, None], -jnp.inf), axis=2)
        return (totals - jnp.take_along_axis(logits, opening[..., None] + targets.astype(int), axis=1)).mean(axis=-1)

    def queries(self, examples: Sequence[SpanExample]) -> list[Query]:
        return [
            (
                [tokens._replace(at=np.arange(len(tokens.ids))) for tokens in passage.sequences],
                functools.partial(self._believe, passage),
            )
            for passage in self._passages(examples)
        ]

    def decide(self, example: SpanExample, beliefs: Sequence[Any]) -> Prediction:
        odds: Counter[tuple[int, int]] = Counter()
        for belief in beliefs:
            odds.update(belief)
        (start, end), total = odds.most_common(1)[0]
        return {"answer": example.context[start:end], "start": start, "end": end, "probability": total / len(beliefs)}

    def score(self, examples: Sequence[SpanExample], predictions: Sequence[Prediction]) -> Scores:
        truth = [[answer.text for answer in example.answers or ()] for example in examples]
        return Scores(answer_scores(truth, [prediction["answer"] for prediction in predictions]))

    def _believe(self, passage: _Passage, logits: list[np.ndarray]) -> dict[tuple[int, int], float]:
        """The best spans of characters, with their probabilities among themselves."""
        scores: dict[tuple[int, int], float] = {}
        for window, tokens, values in zip(passage.windows, passage.sequences, logits, strict=True):
            # An answer neither starts nor ends with a piece that is only white space.
            is_blank = np.diff(passage.offsets[window.start : window.stop]) == 0
            starts, ends = np.where(is_blank, -np.inf, values[tokens.second : -1]).T
            lasts = np.arange(len(starts))[:, None] + np.arange(_LONGEST_ANSWER)
            sums = (starts[:, None] + np.append(ends, np.full(_LONGEST_ANSWER, -np.inf))[lasts]).ravel()
            for best in np.argsort(-sums, kind="stable")[: min(_CANDIDATES, np.isfinite(sums).sum())]:
                first, last = window.start + best // _LONGEST_ANSWER, window.start + lasts.flat[best]
                span = int(passage.offsets[first, 0]), int(passage.offsets[last, 1])
                scores[span] = max(scores.get(span, -np.inf), sums[best])
        if self.config.no_answer or not scores:
            scores[_NO_ANSWER] = min(values[0].sum() for values in logits)
        return dict(zip(scores, softmax(np.array(list(scores.values()))).tolist(), strict=True))

    def _passages(self, examples: Sequence[SpanExample]) -> list[_Passage]:
        texts = list(dict.fromkeys(example.context for example in examples))
        contexts = dict(zip(texts, self.tokenizer.pieces_of(texts), strict=True))
        passages, longest = [], min(_LONGEST_QUESTION, self.seq_len // 2)
        for example, question in zip(
            examples, self.tokenizer.ids_of([each.question for each in examples]), strict=True
        ):
            self.note(f"question(s) cut to {longest} pieces", len(question) > longest)
            (ids, offsets), question = contexts[example.context], question[:longest]
            room = self.seq_len - len(question) - 2 - self.tokenizer.pair_separators
            step = min(
                self.config.window_step or room - min(_OVERLAP, room // 2), max(room - _LONGEST_ANSWER, room // 2)
            )
            parts = windows(len(ids), room, step)
            sequences = [join(self.tokenizer, question, ids[part.start : part.stop]) for part in parts]
            passages.append(_Passage(offsets, parts, sequences))
        return passages
