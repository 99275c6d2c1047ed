"""What the four fine-tuning tasks share."""

import abc
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from flax.traverse_util import path_aware_map

from jbert.config import FieldConfig, FinetuneConfig, ModelConfig
from jbert.data.sequences import Tokens, Unit, cut_to_fit, join
from jbert.data.source_file import SourceFile
from jbert.errors import UserError
from jbert.metrics.classes import ClassRow
from jbert.model import sizes
from jbert.model.network import Network
from jbert.tasks.labels import Labels
from jbert.tokenizer import Tokenizer
from jbert.types import Batch, DropoutKey, Params, Stat, Stats

log = logging.getLogger(__name__)

Example = TypeVar("Example")
Prediction = dict[str, Any]

# The sequences that a model must see for one example, and what turns its logits on them into a belief.
Query = tuple[list[Tokens], Callable[[list[np.ndarray]], Any]]


class Scores(NamedTuple):
    figures: dict[str, float]
    classes: Sequence[ClassRow] = ()
    confusion: tuple[Sequence[str], np.ndarray] | None = None  # the names, and counts with a row for each true one


class FinetuneTask(abc.ABC, Generic[Example]):
    """A belief is what one model thinks of one example, in a form that an ensemble can average."""

    name: ClassVar[str]

    def __init__(self, model: ModelConfig, config: FinetuneConfig, tokenizer: Tokenizer, seq_len: int) -> None:
        self.config, self.tokenizer, self.seq_len = config, tokenizer, seq_len
        heads = ((self.name, self.outputs(config)),)
        self.network = Network(
            model, tokenizer.size, heads, feature_layers=config.feature_layers, separator_id=tokenizer.sep_id
        )
        self.frozen: Params = {}
        self.loss_weights: Mapping[str, float] = {}
        self.labels = Labels(config.labels)
        self._notes: Counter[str] = Counter()

    @staticmethod
    @abc.abstractmethod
    def read(files: Sequence[SourceFile], config: FieldConfig, labelled: bool) -> Iterator[Example]: ...

    @staticmethod
    @abc.abstractmethod
    def example(given: Any, place: str) -> Example:
        """From what a caller of `Model.predict` passes."""

    @staticmethod
    @abc.abstractmethod
    def settle(config: FinetuneConfig, examples: Sequence[Example]) -> FinetuneConfig:
        """The config, with what it leaves open taken from the training examples."""

    @staticmethod
    @abc.abstractmethod
    def outputs(config: FinetuneConfig) -> int: ...

    @abc.abstractmethod
    def metrics(self) -> tuple[str, ...]:
        """The names of the figures, with the one that picks the best checkpoint first."""

    @abc.abstractmethod
    def units(self, examples: Sequence[Example]) -> list[Unit]:
        """What to train on, with targets."""

    @abc.abstractmethod
    def losses(self, logits: jax.Array, targets: jax.Array, batch: Batch) -> jax.Array:
        """[B, T], for each target."""

    @abc.abstractmethod
    def queries(self, examples: Sequence[Example]) -> list[Query]: ...

    @abc.abstractmethod
    def decide(self, example: Example, beliefs: Sequence[Any]) -> Prediction: ...

    @abc.abstractmethod
    def score(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Scores: ...

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse labels that could not be scored."""

    def init(self, key: jax.Array) -> Params:
        return self.network.new_params(key)

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        return batch

    def forward(self, params: Params, batch: Batch, key: DropoutKey | None = None) -> jax.Array:
        return self.network.logits(params, batch, key)[self.name]

    def loss(self, params: Params, batch: Batch, key: DropoutKey | None) -> Stats:
        weights, targets = batch.weights[self.name], jax.numpy.asarray(batch.targets[self.name])
        losses = self.losses(self.forward(params, batch, key), targets, batch)
        return {f"{self.name}_loss": Stat((losses * weights).sum(), weights.sum())}

    def rate_scales(self, params: Params) -> Any:
        """Each parameter's share of the learning rate: 0 if it is frozen, and less for lower layers if they decay."""
        layers = self.network.config.layers
        frozen = layers if self.config.feature_layers else self.config.frozen_layers

        def scale(path: tuple[Any, ...], _: object) -> float:
            if path[0] != "encoder" or path[1] == "pooler":
                return 1.0
            depth = int(path[2]) + 1 if path[1] == "layers" else layers if path[1] == "norm" else 0
            return 0.0 if frozen is not None and depth <= frozen else self.config.layer_decay ** (layers + 1 - depth)

        return path_aware_map(scale, params)

    def flops_per_token(self, seq_len: int) -> float:
        model = self.network.config
        frozen = model.layers if self.config.feature_layers else self.config.frozen_layers or 0
        return sizes.encoder_flops_per_token(model, seq_len) * (1 - 2 / 3 * frozen / model.layers)

    def joined(self, first: list[int], second: list[int] | None) -> Tokens:
        kept = cut_to_fit(first, second, self.seq_len, self.tokenizer.pair_separators)
        self.note(f"text(s) cut to {self.seq_len} pieces", kept != (first, second))
        return join(self.tokenizer, *kept)

    def note(self, what: str, count: int) -> None:
        self._notes[what] += count

    def tell_notes(self) -> None:
        for what, count in (+self._notes).items():
            log.warning(f"{count:,} {what}.")
        self._notes.clear()


def wrong_input(given: Any, place: str, wanted: str) -> UserError:
    return UserError(f"{place} is {repr(given)[:60]}, and this model takes {wanted}. Pass that, or a list of them.")
