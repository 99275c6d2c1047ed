"""Extractive question answering: the model finds the span of a context that answers a question, if any does."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbert.config import TuningConfig
from jbert.data.labelled.labels import softmax
from jbert.data.labelled.spans import SpanExample, read_spans
from jbert.data.rows.sequences import SequenceGroup, TokenSequence, Window, join, show_tokens, windows
from jbert.errors import UserError
from jbert.models.heads import Head
from jbert.scoring.intervals import Resampled, means_of
from jbert.scoring.squad import answer_scores, each_answers_scores, is_scored_by_character
from jbert.tasks.base.finetune import FinetuneTask, Prediction, Query
from jbert.tasks.base.texts import wrong_input
from jbert.types import Batch

_LONGEST_QUESTION, _LONGEST_ANSWER = 64, 30  # tokens
_OVERLAP = 128  # the tokens that two windows share, unless finetune.window_step is set
_CANDIDATES = 20
_NO_ANSWER = (0, 0)


class _Passage(NamedTuple):
    offsets: np.ndarray  # [tokens, 2]: each token's characters in the context
    windows: list[Window]
    sequences: list[TokenSequence]
    firsts: list[int]  # where each sequence's context starts


@dataclasses.dataclass(frozen=True)
class SpanConfig(TuningConfig):
    """The keys of `finetune` that question answering reads."""

    window_step: int | None = None
    no_answer: bool | None = None


class Span(FinetuneTask[SpanExample]):
    """Extractive question answering, as in SQuAD. A long context is read in windows."""

    name = "span"
    config_type = SpanConfig
    reads_pooling = False
    pipeline = "question-answering"
    published_seq_len = 384
    read = staticmethod(read_spans)

    @staticmethod
    def example(value: Any, place: str) -> SpanExample:
        match value:
            case {"question": str(question), "context": str(context)}:
                return SpanExample(place, None, question, context, None)
        raise wrong_input(value, place, "a dict with a `question` and a `context`")

    @staticmethod
    def complete_config(config: SpanConfig, examples: Sequence[SpanExample]) -> SpanConfig:
        unanswerable = next((example for example in examples if not example.answers), None)
        if unanswerable and config.no_answer is False:
            raise UserError(f"{unanswerable.place}: the question has no answer. Pass --config.finetune.no_answer=true.")
        return dataclasses.replace(config, no_answer=bool(config.no_answer or unanswerable))

    @classmethod
    def head(cls, config: SpanConfig) -> Head:
        return Head(cls.name, 2, global_tokens="first_text")

    def metrics(self) -> tuple[str, ...]:
        return ("f1", "exact_match")

    def check(self, examples: Sequence[SpanExample]) -> None:
        if is_scored_by_character(_gold_answers(examples)):
            self.note("question(s) are scored by character, as the answers are written without spaces", len(examples))
        what = "question(s) have no answer, which the model cannot say without finetune.no_answer or --task=squad2"
        self.note(what, 0 if self.config.no_answer else sum(not example.answers for example in examples))

    def training_sequences(self, examples: Sequence[SpanExample]) -> list[SequenceGroup]:
        """Return a sequence for each window. Targets count from [CLS], and are 0 unless it holds the whole answer."""
        groups: list[SequenceGroup] = []
        for example, passage in zip(examples, self._passages(examples), strict=True):
            first, last = 0, -1
            if example.answers:
                text, start = example.answers[0]
                first = int(np.searchsorted(passage.offsets[:, 1], start, "right"))
                last = int(np.searchsorted(passage.offsets[:, 0], start + len(text))) - 1
            for window, tokens, offset in zip(passage.windows, passage.sequences, passage.firsts, strict=True):
                inside = window.start <= first <= last < window.stop
                targets = np.array([[first, last]]) + offset - tokens.at - window.start if inside else np.zeros((1, 2))
                groups.append([tokens._replace(targets=targets.astype(np.float32))])
        return groups

    def show(self, group: SequenceGroup) -> str:
        ids, (first, last) = group[0].ids, group[0].targets[0].astype(int) + group[0].at
        has_answer = group[0].targets.any()
        answer = show_tokens(self.tokenizer, ids[first : last + 1]) if has_answer else "no answer in this window"
        return f"{show_tokens(self.tokenizer, ids)}  ->  {answer}"

    def count_labels(self, groups: Sequence[SequenceGroup]) -> str:
        answered = sum(bool(group[0].targets.any()) for group in groups)
        return f"{answered:,} window(s) with an answer, {len(groups) - answered:,} without"

    def training_positions(self, batch: Batch) -> None:
        """Ask for the logits at every position, since the softmax spans a whole window."""

    def slot_losses(self, logits: jax.Array, targets: jax.Array, batch: Batch) -> jax.Array:
        cls_positions = batch.target_positions[self.name]
        segments = batch.tokens.segment_ids
        in_window = jnp.take_along_axis(segments, cls_positions, axis=1)[:, :, None] == segments[:, None, :]
        totals = jax.nn.logsumexp(jnp.where(in_window[..., None], logits[:, None], -jnp.inf), axis=2)
        return (totals - jnp.take_along_axis(logits, cls_positions[..., None] + targets.astype(int), axis=1)).mean(
            axis=-1
        )

    def queries(self, examples: Sequence[SpanExample]) -> list[Query]:
        return [
            (
                [tokens._replace(at=np.arange(len(tokens.ids))) for tokens in passage.sequences],
                functools.partial(self._probabilities, passage),
            )
            for passage in self._passages(examples)
        ]

    def mean(self, outputs: Sequence[Any]) -> dict[tuple[int, int], float]:
        totals: Counter[tuple[int, int]] = Counter()
        for output in outputs:
            totals.update(output)
        return {span: total / len(outputs) for span, total in totals.items()}

    def predict(self, example: SpanExample, probabilities: dict[tuple[int, int], float]) -> Prediction:
        (start, end), probability = max(probabilities.items(), key=lambda entry: entry[1])
        return {"answer": example.context[start:end], "start": start, "end": end, "probability": probability}

    def score(self, examples: Sequence[SpanExample], predictions: Sequence[Prediction]) -> dict[str, float]:
        return answer_scores(_gold_answers(examples), [prediction["answer"] for prediction in predictions])

    def resampled_scores(self, examples: Sequence[SpanExample], predictions: Sequence[Prediction]) -> Resampled:
        return means_of(
            each_answers_scores(_gold_answers(examples), [prediction["answer"] for prediction in predictions])
        )

    def _probabilities(self, passage: _Passage, logits: list[np.ndarray]) -> dict[tuple[int, int], float]:
        """Return the best spans of characters, with probabilities that are normalised over those spans."""
        scores: dict[tuple[int, int], float] = {}
        for window, offset, values in zip(passage.windows, passage.firsts, logits, strict=True):
            # An answer neither starts nor ends with a token that is only white space.
            is_blank = np.diff(passage.offsets[window.start : window.stop]) == 0
            starts, ends = np.where(is_blank, -np.inf, values[offset : offset + len(is_blank)]).T
            lasts = np.arange(len(starts))[:, None] + np.arange(_LONGEST_ANSWER)
            sums = (starts[:, None] + np.append(ends, np.full(_LONGEST_ANSWER, -np.inf))[lasts]).ravel()
            for best in np.argsort(-sums, kind="stable")[: min(_CANDIDATES, np.isfinite(sums).sum())]:
                first, last = window.start + best // _LONGEST_ANSWER, window.start + lasts.flat[best]
                span = int(passage.offsets[first, 0]), int(passage.offsets[last, 1])
                scores[span] = max(scores.get(span, -np.inf), sums[best])
        if self.config.no_answer or not scores:
            pairs = zip(logits, passage.sequences, strict=True)
            scores[_NO_ANSWER] = min(values[tokens.at].sum() for values, tokens in pairs)
        return dict(zip(scores, softmax(np.array(list(scores.values()))).tolist(), strict=True))

    def _passages(self, examples: Sequence[SpanExample]) -> list[_Passage]:
        texts = list(dict.fromkeys(example.context for example in examples))
        contexts = dict(zip(texts, self.tokenizer.ids_and_offsets(texts), strict=True))
        passages, longest = [], min(_LONGEST_QUESTION, self.seq_len // 2)
        questions = self.ids_to_cut([example.question for example in examples])
        for example, question in zip(examples, questions, strict=True):
            self.note(f"question(s) cut to {longest} tokens", len(question) > longest)
            (ids, offsets), question = contexts[example.context], question[:longest]
            room = self.tokenizer.frame.room(self.seq_len, is_pair=True) - len(question)
            step = min(
                self.config.window_step or room - min(_OVERLAP, room // 2), max(room - _LONGEST_ANSWER, room // 2)
            )
            parts = windows(len(ids), room, step)
            stretches = [ids[part.start : part.stop] for part in parts]
            if self.tokenizer.template == "cls_last":  # XLNet reads the question last, beside its [CLS]
                sequences = [self.joined(stretch, question) for stretch in stretches]
                passages.append(_Passage(offsets, parts, sequences, [0] * len(parts)))
            else:
                sequences = [join(self.tokenizer, question, stretch) for stretch in stretches]
                passages.append(_Passage(offsets, parts, sequences, [tokens.second for tokens in sequences]))
        return passages


def _gold_answers(examples: Sequence[SpanExample]) -> list[list[str]]:
    return [[answer.text for answer in example.answers or ()] for example in examples]
