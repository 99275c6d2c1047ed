"""What a run asks of a task: its data, its model and heads, its loss, and how to report on it."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jbert.config import Architecture, Compute, Config
from jbert.config.convert import part_of
from jbert.config.recipe import Recipe
from jbert.data.corpus.corpora import HeldOutCorpus
from jbert.errors import UserError
from jbert.models.network import Network
from jbert.tokenizer import Tokenizer
from jbert.training.loop import Stage
from jbert.training.phases import check_batch_sizes
from jbert.training.records import Line, Plot
from jbert.types import Batch, DropoutKey, Params, Stats

Part = tuple[Network, Params]  # a model with its weights
Mine = Callable[[Sequence[str], Sequence[str], int], np.ndarray]  # queries, documents and N, to each one's nearest N


@dataclasses.dataclass(frozen=True)
class Setup:
    """All that a task is built from, beside its own config keys."""

    architecture: Architecture
    tokenizer: Tokenizer
    seq_len: int
    compute: Compute = Compute()  # noqa: RUF009, as it is frozen
    padded_vocab_size: int = 0  # of a published model whose embeddings have unused rows
    target_length: int | None = None  # of an encoder-decoder's rows, if it is not `seq_len`
    teacher: Part | None = None
    log_frequencies: np.ndarray | None = None  # of each token in the training text
    inputs: Mapping[str, Any] | None = None  # what a fine-tuned model was trained on; None during its training
    top_labels: int | None = None  # how many of the likeliest a prediction lists; None is all
    recipe: Recipe | None = None  # of an embedding model
    mine: Mine | None = None
    earlier_corpora: Sequence[str] = ()  # the digests of a resumed run's corpora, if an earlier reading gave them

    @property
    def vocab_size(self) -> int:
        return self.padded_vocab_size or self.tokenizer.size


class Dataset(NamedTuple):
    """A task's data, ready for the loop."""

    stages: list[Stage]
    summary: list[tuple[str, str]]
    training_digests: list[str]  # which a resumed run must match
    held_out_digests: list[str]  # which hosts must agree on
    metric: str | None = None  # the held-out metric that picks the best checkpoint; without one, the last is best
    log_frequencies: np.ndarray | None = None
    held_out_text: Sequence[HeldOutCorpus] = ()
    preview: Sequence[tuple[str, str]] = ()  # quotes the data, so unlike the summary it stays out of the model card
    inputs: Mapping[str, Any] = {}  # the columns that were read, for the model to remember
    target_length: int | None = None


class TaskData(abc.ABC):
    """A task's files. Making one finds them, which is quick and catches most mistakes; the methods follow in order."""

    @abc.abstractmethod
    def check(self, config: Config, tokenizer: Tokenizer | None) -> Tokenizer | None:
        """For `train --check`: what can be refused without opening the data. Gives the tokenizer, if one exists yet."""

    def tokenizer(self, config: Config) -> Tokenizer:
        """For a run that starts from no model."""
        raise UserError("Fine-tuning needs a model to start from. Pass --config.init=MODEL.")

    def complete_config(self, config: Config, tokenizer: Tokenizer) -> Config:
        """The config, with what it leaves to the data filled in."""
        return config

    @abc.abstractmethod
    def open(self, config: Config, setup: Setup, mesh: Mesh, length_multiple: int) -> Dataset:
        """Where the data chooses the rows' length, it is a multiple of `length_multiple`."""


class Task(abc.ABC):
    """One objective. It is the loop's `Objective`, and never changes once it is built."""

    name: ClassVar[str]
    section: ClassVar[str]  # of the config, where its keys are
    config_type: ClassVar[type]  # a dataclass that names those keys
    special_tokens: ClassVar[tuple[str, ...]] = ("pad", "cls", "sep")  # that an encoder's tokenizer must have
    pipeline: ClassVar[str] = "feature-extraction"  # Hugging Face's name for what the model does
    plot: ClassVar[Plot] = Plot()

    config: Any  # a `config_type`
    network: Network
    frozen: Params = {}
    loss_weights: Mapping[str, float] = {}
    logits_per_token = 0.0  # in training, where they take enough memory to matter
    most_tokens_on_cpu: int | None = None  # in one micro-batch, even where more would fit

    def __init__(self, config: Any, setup: Setup) -> None:
        self.config, self.setup, self.tokenizer = part_of(config, self.config_type), setup, setup.tokenizer

    @classmethod
    def from_config(cls, config: Config, setup: Setup) -> Self:
        return cls(getattr(config, cls.section), setup)

    def with_compute(self, compute: Compute) -> Self:
        return type(self)(self.config, dataclasses.replace(self.setup, compute=compute))

    @classmethod
    @abc.abstractmethod
    def find_data(cls, config: Config) -> TaskData: ...

    @classmethod
    def check_batches(cls, config: Config, row_shards: int) -> None:
        """Refuse batches that do not divide over the devices."""
        check_batch_sizes(config.train, row_shards)

    @classmethod
    def checked_tokenizer(cls, config: Config, tokenizer: Tokenizer) -> Tokenizer:
        """The tokenizer, laying out texts as this model wants them."""
        if not config.model.causal:
            tokenizer.require(cls.special_tokens)
        return tokenizer.with_template(config.template)

    @classmethod
    def required_heads(cls, config: Config) -> list[str]:
        """Those that the model's family must have, as the run could otherwise not be exported."""
        return []

    def init(self, key: jax.Array) -> Params:
        return self.network.new_params(key)

    def rate_scales(self, params: Params) -> Any:
        return jax.tree.map(lambda _: 1.0, params)

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        return batch

    @abc.abstractmethod
    def loss(self, params: Params, batch: Batch, key: DropoutKey | None) -> Stats: ...

    @abc.abstractmethod
    def flops_per_token(self, seq_len: int) -> float: ...

    def parts(self, params: Params) -> dict[str, Part]:
        """The models that a run yields, by name and with the main one first."""
        return {"encoder": (self.network, params)}

    @abc.abstractmethod
    def describe(self) -> str:
        """For the summary."""

    def format_metrics(self, line: Line) -> str:
        """A logged line's held-out metrics."""
        return ", ".join(f"{name.removeprefix('eval/')} {line[name]:.4f}" for name in line if name.startswith("eval/"))

    def plateau_warning(self, line: Line) -> str | None:
        """What to say if a line's held-out metrics show that the model has learnt next to nothing."""
        return None

    def showcase(self, params: Params, dataset: Dataset) -> list[tuple[str, str]]:
        """A few texts, each with what the model makes of it, to show at the end of a run."""
        return []
