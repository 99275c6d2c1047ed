"""Multiple choice: which of several texts goes with a context."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbert.config import TuningConfig
from jbert.data.labelled.choices import ChoiceExample, read_choices
from jbert.data.labelled.labels import softmax
from jbert.data.rows.sequences import SequenceGroup, TokenSequence, show_tokens
from jbert.models.heads import Head
from jbert.scoring.intervals import Resampled, means_of
from jbert.tasks.base.finetune import FinetuneTask, Prediction, Query
from jbert.tasks.base.texts import wrong_input
from jbert.types import Batch


class Choice(FinetuneTask[ChoiceExample]):
    """Multiple choice, as in SWAG. Each choice is scored with its context, and a softmax spans the choices."""

    name = "choice"
    config_type = TuningConfig
    pipeline = "multiple-choice"
    read = staticmethod(read_choices)

    @staticmethod
    def example(value: Any, place: str) -> ChoiceExample:
        match value:
            case {"context": str(context), "choices": [str(), *_] as choices}:
                return ChoiceExample(place, None, context, tuple(choices), None)
        raise wrong_input(value, place, "a dict with a `context` and a list of `choices`")

    @classmethod
    def head(cls, config: TuningConfig) -> Head:
        return Head(cls.name, 1, pooled=True, dropout=True, global_tokens="second_text")

    def metrics(self) -> tuple[str, ...]:
        return ("accuracy",)

    def training_sequences(self, examples: Sequence[ChoiceExample]) -> list[SequenceGroup]:
        """Return a group for each example. A choice's two targets say whether it is the first and the right one."""
        return [
            [
                tokens._replace(targets=np.array([[number == 0, number == example.label]], np.float32))
                for number, tokens in enumerate(choices)
            ]
            for example, choices in zip(examples, self._tokens(examples), strict=True)
        ]

    def show(self, group: SequenceGroup) -> str:
        right = _right_choice(group)
        return f"{show_tokens(self.tokenizer, group[right].ids)}  ->  right, as choice {right + 1} of {len(group)}"

    def count_labels(self, groups: Sequence[SequenceGroup]) -> str:
        counts = np.bincount(list(map(_right_choice, groups)), minlength=max(map(len, groups)))
        return ", ".join(f"choice {number}: {count:,}" for number, count in enumerate(counts, 1))

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        """Weigh only the right choice, so that each example counts once."""
        return super().prepare(batch._replace(weights={self.name: batch.targets[self.name][..., 1]}), key)

    def slot_losses(self, logits: jax.Array, targets: jax.Array, batch: Batch) -> jax.Array:
        positions = jnp.asarray(batch.target_positions[self.name])
        is_used = (positions > 0).at[:, 0].set(True)
        example = jnp.cumsum(targets[..., 0], axis=1) * is_used
        same_example = example[:, :, None] == example[:, None, :]
        return jax.nn.logsumexp(jnp.where(same_example, logits[:, None, :, 0], -jnp.inf), axis=-1) - logits[..., 0]

    def queries(self, examples: Sequence[ChoiceExample]) -> list[Query]:
        return [(choices, lambda logits: softmax(np.ravel(logits))) for choices in self._tokens(examples)]

    def predict(self, example: ChoiceExample, probabilities: np.ndarray) -> Prediction:
        best = int(probabilities.argmax())
        return {
            "choice": best,
            "text": example.choices[best],
            "probability": float(probabilities[best]),
            "probabilities": probabilities.tolist(),
        }

    def score(self, examples: Sequence[ChoiceExample], predictions: Sequence[Prediction]) -> dict[str, float]:
        return dict(self.resampled_scores(examples, predictions)(np.arange(len(examples))))

    def resampled_scores(self, examples: Sequence[ChoiceExample], predictions: Sequence[Prediction]) -> Resampled:
        pairs = zip(examples, predictions, strict=True)
        return means_of({"accuracy": [example.label == prediction["choice"] for example, prediction in pairs]})

    def _tokens(self, examples: Sequence[ChoiceExample]) -> list[list[TokenSequence]]:
        contexts = self.ids_to_cut([example.context for example in examples])
        choices = iter(self.ids_to_cut([choice for example in examples for choice in example.choices]))
        return [
            [self.joined(context, next(choices)) for _ in example.choices]
            for example, context in zip(examples, contexts, strict=True)
        ]


def _right_choice(group: SequenceGroup) -> int:
    return next(number for number, tokens in enumerate(group) if tokens.targets[0, 1])
