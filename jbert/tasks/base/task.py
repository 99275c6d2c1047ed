"""What a run asks of a task: which keys and models it takes, its heads, its loss, and how to report on it."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self, get_type_hints

import jax
import numpy as np

from jbert.config import Architecture, Compute, Config
from jbert.config.convert import part_of
from jbert.config.recipe import Recipe
from jbert.errors import UserError
from jbert.models.network import Network
from jbert.tokenizer import Tokenizer
from jbert.training.records import Line, Plot
from jbert.training.stages import check_batch_sizes
from jbert.types import Batch, DropoutKey, Params, Stats

Part = tuple[Network, Params]  # a model with its weights

ENCODER, DECODER, XLNET, T5, ENCODER_DECODER = "an encoder", "a decoder", "an XLNet", "a T5", "an encoder-decoder"
FINETUNING_KEYS = ("finetune.task", "finetune.metric", "finetune.epochs", "finetune.patience")
VOCAB_KEYS = ("vocab.size", "vocab.kind", "vocab.cased")


def model_kind(model: Architecture) -> str:
    """Return the kind of the model, which decides what tasks can train it."""
    if model.decoder_layers:
        return T5 if model.relative_buckets else ENCODER_DECODER
    if model.causal:
        return DECODER
    return XLNET if model.layer_type == "relative" else ENCODER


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

    @property
    def vocab_size(self) -> int:
        return self.padded_vocab_size or self.tokenizer.size


class Task(abc.ABC):
    """One objective. It is the loop's `Objective`, and never changes once it is built."""

    name: ClassVar[str]
    section: ClassVar[str]  # of the config, where its keys are
    config_type: ClassVar[type]  # a dataclass that names those keys
    other_keys: ClassVar[tuple[str, ...]] = ()  # that the run and the data read for it, and not for every task
    key_advice: ClassVar[Mapping[str, str]] = {}  # what to do in place of setting a key that it does not use
    model_kinds: ClassVar[tuple[str, ...]] = (ENCODER, DECODER, XLNET)  # that it can train
    joins_others: ClassVar[bool] = False  # whether it can be one of a multi-task run's tasks
    reads_pooling: ClassVar[bool] = False  # whether its answers depend on `model.pooling`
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
    def used_keys(cls, config: Config) -> set[str]:
        """Return the keys that this task reads, beside those that every task has. A run refuses the others."""
        return {f"{cls.section}.{key}" for key in get_type_hints(cls.config_type)}.union(cls.other_keys)

    @classmethod
    def check_config(cls, config: Config) -> None:
        """Refuse a model or a value that this task cannot train with."""
        if model_kind(config.model) not in cls.model_kinds:
            raise UserError(cls.wrong_model_message(config))

    @classmethod
    def wrong_model_message(cls, config: Config) -> str:
        return f"{config.source} is an encoder-decoder, which writes texts. Pass --config=finetune/seq2seq."

    @classmethod
    def trained_recipe(cls, config: Config, given: Recipe | None) -> Recipe | None:
        """Return the recipe of the sentence vectors that the task trains, from that of the first model."""
        return None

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

    def loaded_settings(self, config: Config, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields of `Weights` in which the trained model differs from the run's config."""
        return {}

    def usage(self, model: str, config: Config, inputs: Mapping[str, Any]) -> dict[str, str]:
        """Return the commands that use the trained model, by their purpose. `model` is quoted for a shell."""
        return {}
