"""What the fine-tuning tasks share."""

import abc
import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jbert.config import Config, FieldConfig, TuningConfig
from jbert.data.labelled.columns import Inputs
from jbert.data.labelled.source import Examples
from jbert.data.labelled.texts import RowExample, read_rows
from jbert.data.rows.preview import show_tokens
from jbert.data.rows.sequences import SequenceGroup, TokenSequence, cut_warning, join
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError, first_line
from jbert.models import sizes
from jbert.models.heads import Head, custom_head, lm_head
from jbert.models.network import Network
from jbert.scoring.classes import ClassRow
from jbert.scoring.intervals import Resampled
from jbert.tasks.base.layer_rates import check_layers, layer_scales
from jbert.tasks.base.losses import class_stats, weighted
from jbert.tasks.base.task import FINETUNING_KEYS, Part, Setup, Task
from jbert.tokenizer.templates import cut_to_fit
from jbert.types import Array, Batch, DropoutKey, Params, Stats

log = logging.getLogger(__name__)

_LM_WEIGHT = 0.5  # GPT's
_COLUMN_KEYS = ("data.layout", "data.pair_field", "data.label_field", "data.decimal")
_CHOICE_KEYS = ("data.question_field", "data.choice_fields", "data.choice_labels")
# Without pairs, an embedding model and a reranker train on crops of a corpus.
SEARCH_KEYS = (*FINETUNING_KEYS, *_COLUMN_KEYS, "data.weights", "data.drop_duplicates")

Example = TypeVar("Example")
Prediction = dict[str, Any]

# The sequences that a model must see for one example, and what turns its logits into something to average.
Query = tuple[list[TokenSequence], Callable[[list[np.ndarray]], Any]]


class Breakdown(NamedTuple):
    """A model's results for each class, where the task has classes."""

    classes: Sequence[ClassRow] = ()
    confusion: tuple[Sequence[str], np.ndarray] | None = None  # the names, and counts with a row for each true one


@dataclasses.dataclass(frozen=True)
class LabelsConfig(TuningConfig):
    """The keys of `finetune` that a task reads unless it names others."""

    labels: tuple[str, ...] = ()


class FinetuneTask(Task, Generic[Example]):
    """A task on labelled examples, public as `jbert.Task`. docs/research.md shows how to write one.

    Its `name` and its first six methods are all that a user's task defines. The others have what suits a text, or a
    pair, with one answer, and the tasks on words, spans and choices replace them.
    """

    section = "finetune"
    config_type: ClassVar[type] = LabelsConfig
    other_keys: ClassVar[tuple[str, ...]] = (*FINETUNING_KEYS, *_COLUMN_KEYS, *_CHOICE_KEYS)
    joins_others: ClassVar[bool] = True
    reads_pooling: ClassVar[bool] = True
    published_seq_len: ClassVar[int | None] = None  # for a model that does not say; None is the model's limit

    @abc.abstractmethod
    def head(self, config: Any) -> nn.Module | Head:
        """A Flax module from [examples, hidden] to logits, [examples, outputs]; or a `Head` with the task's name."""

    def target(self, example: Example) -> ArrayLike:
        """The number, or the numbers, that the loss needs of an example."""
        raise NotImplementedError

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """Each example's loss, from its logits and its target, which both have a row for each example."""
        raise NotImplementedError

    @abc.abstractmethod
    def predict(self, example: Example, output: Any) -> Prediction:
        """What the model answers. `output` is the example's logits, unless `queries` makes something else of them."""

    @abc.abstractmethod
    def metrics(self) -> tuple[str, ...]:
        """Their names. The best checkpoint is the one where the first is highest."""

    @abc.abstractmethod
    def score(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> dict[str, float]:
        """The metrics."""

    def __init__(self, config: Any, setup: Setup) -> None:
        super().__init__(config, setup)
        self.seq_len, head = setup.seq_len, self.head(self.config)
        if not isinstance(head, Head):
            head = custom_head(self.name, head, setup.architecture.output_size)
        self.network = Network(
            setup.architecture,
            setup.vocab_size,
            (head,),
            setup.compute,
            feature_layers=config.feature_layers,
            separator_id=setup.tokenizer.sep_id if setup.architecture.global_tokens else -1,
        )
        self._trained_network, lm_weight = self.network, config.lm_weight
        if lm_weight is None:  # on frozen layers it could change nothing
            lm_weight = _LM_WEIGHT if setup.architecture.causal and not config.feature_layers else 0
        if lm_weight:
            self._trained_network = self.network.clone(heads=(*self.network.heads, lm_head(setup.vocab_size)))
            self.loss_weights, self.logits_per_token = {"lm": lm_weight}, setup.vocab_size
        self._notes: Counter[str] = Counter()
        self._cut = self._joined = 0

    @classmethod
    def check_config(cls, config: Config) -> None:
        super().check_config(config)
        check_layers(config)
        if config.finetune.lm_weight and not config.model.causal:
            raise UserError("Only a decoder has a language-model loss in fine-tuning. Unset finetune.lm_weight.")

    @classmethod
    def check_batches(cls, config: Config, row_shards: int) -> None:
        """Any number of examples can be packed into rows that divide."""

    @staticmethod
    def read(
        files: Sequence[SourceFile], config: FieldConfig, labelled: bool, trained: Inputs | None = None
    ) -> Examples[Any]:
        return read_rows(files, config, labelled, trained)

    @staticmethod
    def example(given: Any, place: str) -> Any:
        """From what a caller of `Model.predict` passes."""
        return RowExample(place, None, *text_and_pair(given, place), given if isinstance(given, dict) else {})

    @staticmethod
    def complete_config(config: Any, examples: Sequence[Example]) -> Any:
        """The task's config, with what it leaves open taken from the training examples."""
        return config

    def balanced_config(self, groups: Sequence[SequenceGroup]) -> Any:
        """The task's config, with what it leaves open taken from the training sequences."""
        return self.config

    def targets(self, examples: Sequence[Any]) -> np.ndarray:
        """A row for each example."""
        rows: list[np.ndarray] = []
        for example in examples:
            try:
                rows.append(np.asarray(self.target(example), np.float32).ravel())
            except (KeyError, TypeError, ValueError) as error:
                cause = f"{type(error).__name__}: {first_line(error)}"
                raise UserError(f"{example.place}: `target` fails with {cause}. Mend the row or the task.") from error
            if rows[-1].shape != rows[0].shape or not rows[-1].size or not np.isfinite(rows[-1]).all():
                raise UserError(
                    f"{example.place}: the target is {rows[-1].tolist()}. "
                    f"Give every example {max(rows[0].size, 1)} finite number(s)."
                )
        return np.array(rows)

    def training_sequences(self, examples: Sequence[Example]) -> list[SequenceGroup]:
        """What to train on, with targets."""
        pairs = zip(self._sequences_of(examples), self.targets(examples), strict=True)
        return [[tokens._replace(targets=own[None])] for tokens, own in pairs]

    def slot_losses(self, logits: jax.Array, targets: jax.Array, batch: Batch) -> jax.Array:
        """[B, T]. An unused slot has a target of zeros, at which a loss need not be finite."""
        is_used = jnp.ravel(batch.weights[self.name] > 0)
        logits, rows = logits.reshape(len(is_used), -1), targets.reshape(len(is_used), -1)
        losses = self.losses(jnp.where(is_used[:, None], logits, jax.lax.stop_gradient(logits)), rows)
        if jnp.shape(losses) != is_used.shape:
            raise UserError(
                f"`losses` gives the shape {jnp.shape(losses)} for logits of {logits.shape} and targets of "
                f"{rows.shape}. Return one loss for each example, {is_used.shape}."
            )
        return jnp.where(is_used, losses, 0).reshape(targets.shape[:2])

    def queries(self, examples: Sequence[Example]) -> list[Query]:
        return [([tokens], lambda logits: logits[0][0]) for tokens in self._sequences_of(examples)]

    def mean(self, outputs: Sequence[Any]) -> Any:
        """Of what each model of an ensemble made of an example's query."""
        return np.mean(outputs, axis=0)

    def resampled_scores(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Resampled:
        """It is called a thousand times, so a task may do part of its scoring beforehand."""
        return lambda rows: self.score([examples[row] for row in rows], [predictions[row] for row in rows])

    def breakdown(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Breakdown:
        return Breakdown()

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse labels that could not be scored."""

    def show(self, group: SequenceGroup) -> str:
        """One of the training sequences, with its targets."""
        return (
            f"{show_tokens(self.tokenizer, group[0].ids)}  ->  {', '.join(f'{own:g}' for own in group[0].targets.flat)}"
        )

    def count_labels(self, groups: Sequence[SequenceGroup]) -> str | None:
        """Of all the training sequences."""
        return None

    @staticmethod
    def read_settings(settings: Mapping[str, Any], outputs: int | None) -> dict[str, Any]:
        """The task's config keys, from a Hugging Face config.json and the size of the head beside it."""
        return {}

    def write_settings(self) -> dict[str, Any]:
        """What the task adds to an export's config.json."""
        return {}

    def training_positions(self, batch: Batch) -> Array | None:
        """Where `slot_losses` wants the logits. None is everywhere."""
        return batch.target_positions[self.name]

    def forward(self, params: Params, batch: Batch, key: DropoutKey | None = None) -> jax.Array:
        return self.network.logits(params, batch, key)[self.name]

    def init(self, key: jax.Array) -> Params:
        return self._trained_network.new_params(key)

    def parts(self, params: Params) -> dict[str, Part]:
        return {"encoder": (self.network, {name: part for name, part in params.items() if name != "lm"})}

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        """A decoder also learns to predict its examples' text."""
        if "lm" not in self.loss_weights:
            return batch
        following = jax.tree.map(lambda rows: jnp.pad(rows[:, 1:], [(0, 0), (0, 1)]), batch.tokens)
        goes_on = (following.segment_ids == batch.tokens.segment_ids) & (following.segment_ids > 0)
        return batch._replace(
            targets=batch.targets | {"lm": following.ids}, weights=batch.weights | {"lm": goes_on.astype(jnp.float32)}
        )

    def loss(self, params: Params, batch: Batch, key: DropoutKey | None) -> Stats:
        positions = {self.name: self.training_positions(batch)} | ({"lm": None} if "lm" in batch.weights else {})
        logits = self._trained_network.run(params, batch.tokens, positions, key).logits
        losses = self.slot_losses(logits.pop(self.name), jnp.asarray(batch.targets[self.name]), batch)
        return {f"{self.name}_loss": weighted(losses, batch.weights[self.name])} | class_stats(logits, batch)

    def describe(self) -> str:
        config = self.config
        if config.feature_layers:
            return f"{self.name}; on frozen layers {', '.join(map(str, config.feature_layers))}"
        if config.frozen_layers is not None:
            return f"{self.name}; with the embeddings and {config.frozen_layers} layer(s) frozen"
        if weight := self.loss_weights.get("lm"):
            return f"{self.name}; with the language-model loss at {weight:g}"
        return self.name

    def usage(self, model: str, config: Config, inputs: Mapping[str, Any]) -> dict[str, str]:
        return {"Use it": f"predict --model={model} --input=FILE --output=predictions.jsonl"}

    def rate_scales(self, params: Params) -> Any:
        return layer_scales(self.config, self.network.architecture.layers, params)

    def flops_per_token(self, seq_len: int) -> float:
        model = self.network.architecture
        frozen = model.layers if self.config.feature_layers else self.config.frozen_layers or 0
        head = sizes.lm_flops(model, self.network.vocab_size) if "lm" in self.loss_weights else 0
        return sizes.encoder_flops_per_token(model, seq_len) * (1 - 2 / 3 * frozen / model.layers) + head

    def ids_to_cut(self, texts: Sequence[str]) -> list[list[int]]:
        """For `joined`. Of a very long text, only as much is tokenized as could be kept."""
        return self.tokenizer.first_ids_of(texts, self.seq_len)

    def joined(self, first: list[int], second: list[int] | None) -> TokenSequence:
        kept = cut_to_fit(first, second, self.tokenizer.frame.room(self.seq_len, second is not None))
        self._joined += 1
        self._cut += kept != (first, second)
        tokens = join(self.tokenizer, *kept)
        return (
            tokens._replace(at=tokens.at + len(tokens.ids) - 1) if self.setup.architecture.pooling == "last" else tokens
        )

    def note(self, what: str, count: int) -> None:
        self._notes[what] += count

    def log_notes(self) -> None:
        for what, count in (+self._notes).items():
            log.warning(f"{count:,} {what}.")
        if self._cut:
            log.warning(cut_warning(self._cut, self._joined, self.seq_len, self.setup.architecture.max_positions))
        self._notes.clear()
        self._cut = self._joined = 0

    def _sequences_of(self, examples: Sequence[Any]) -> list[TokenSequence]:
        """Of examples that are a text or a pair."""
        self._note_pairs(examples)
        firsts = self.ids_to_cut([example.text for example in examples])
        seconds = iter(self.ids_to_cut([example.pair for example in examples if example.pair is not None]))
        return [
            self.joined(first, None if example.pair is None else next(seconds))
            for example, first in zip(examples, firsts, strict=True)
        ]

    def _note_pairs(self, examples: Sequence[Any]) -> None:
        if self.setup.inputs is None:
            return
        pairs, takes_pairs = sum(example.pair is not None for example in examples), self.setup.inputs.get("pairs")
        if takes_pairs:
            self.note("input(s) are one text, and the model was trained on pairs", len(examples) - pairs)
        elif takes_pairs is False:
            self.note("input(s) are pairs, and the model was trained on single texts", pairs)
        else:
            self.note("input(s) are read as pairs. The model does not say whether it was trained on pairs", pairs)


def text_and_pair(given: Any, place: str) -> tuple[str, str | None]:
    match given:
        case (str(text), str(pair)) | {"text": str(text), "pair": str(pair)}:
            return text, pair
        case str(text) | {"text": str(text)}:
            return text, None
    raise wrong_input(given, place, "a text, or a tuple of two")


def wrong_input(given: Any, place: str, wanted: str) -> UserError:
    return UserError(f"{place} is {repr(given)[:60]}, and this model takes {wanted}. Pass that, or a list of them.")
