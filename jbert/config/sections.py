"""Every setting, with its type, range and default. docs/configuration.md says what each one means."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple, get_args

from jbert.errors import UserError

PUBLISHED_VOCABULARY = "google-bert/bert-base-uncased"
REQUIRED = "required"  # as `init`, in a config that makes no sense without one


class Range(NamedTuple):
    low: float
    below: float = float("inf")


Count = Annotated[int, Range(1)]
Length = Annotated[int, Range(16)]
Share = Annotated[float, Range(0, 1)]
Amount = Annotated[float, Range(0)]
Weight = Annotated[float, Range(1e-9)]
Layout = Literal["paragraphs", "lines", "wrapped"]
Kernel = Literal["xla", "splash", "cudnn", "pallas_gpu", "pallas_tpu"]
Precision = Literal["float32", "bfloat16"]
Remat = Literal["off", "attention", "full"]
VocabKind = Literal["wordpiece", "sentencepiece", "bpe"]
Activation = Literal["gelu", "gelu_tanh", "relu"]
Biased = Literal["attention", "feed_forward", "norm", "head", "vocabulary"]
Window = Annotated[int, Range(0)]


@dataclass(frozen=True)
class ModelConfig:
    family: str | None = None
    layers: Count = 12
    hidden: Count = 768
    heads: Count = 12
    feed_forward: Count | None = None
    max_positions: Length = 512
    sentence_types: Annotated[int, Range(0)] = 2
    embedding_size: Count | None = None
    layer_groups: Count | None = None
    group_depth: Count = 1
    norm_first: bool = False
    gated: bool = False
    biases: tuple[Biased, ...] = get_args(Biased)
    rotary_base: Weight | None = None
    window_rotary_base: Weight | None = None
    windows: tuple[Window, ...] = ()
    global_tokens: bool = False
    activation: Activation = "gelu"
    mlm_activation: Activation | None = None
    pooler_activation: Literal["tanh", Activation] = "tanh"
    pooling: Literal["cls", "mean"] = "cls"
    head_block: bool = False
    tie_embeddings: bool = True
    dropout: Share = 0.1
    attention_dropout: Share = 0.1
    norm_epsilon: Amount = 1e-12
    init_std: Amount = 0.02
    precision: Precision | None = None
    scan: bool | None = None
    remat: Remat | None = None
    attention: Kernel | None = None

    def __post_init__(self) -> None:
        if self.hidden % self.heads:
            nearest = nearest_divisor(self.hidden, self.heads)
            raise UserError(
                f"model.heads={self.heads} does not divide model.hidden={self.hidden}. Try model.heads={nearest}."
            )
        if self.rotary_base and self.hidden // self.heads % 2:
            raise UserError("Rotary positions turn pairs of values. Make model.hidden / model.heads an even number.")
        if any(window % 2 for window in self.windows):
            raise UserError("A window reaches equally far both ways. Make each of model.windows an even number.")
        if self.layers % self.group_depth or (self.layer_groups or 1) * self.group_depth > self.layers:
            raise UserError(
                f"{self.layers} layers cannot be shared out to {self.layer_groups or 1} group(s) of "
                f"{self.group_depth}. Lower model.layer_groups, or make model.layers a multiple of model.group_depth."
            )

    @property
    def inner_size(self) -> int:
        return self.feed_forward or 4 * self.hidden

    @property
    def blocks(self) -> list[int]:
        """For each layer, the number of the parameters that it runs with."""
        if not self.layer_groups:
            return list(range(self.layers))
        depth, turns = self.group_depth, self.layers // self.group_depth
        return [layer // depth * self.layer_groups // turns * depth + layer % depth for layer in range(self.layers)]

    @property
    def layer_windows(self) -> list[int]:
        """For each layer, the width of its window, or 0 if it sees the whole example."""
        return [self.windows[layer % len(self.windows)] if self.windows else 0 for layer in range(self.layers)]


@dataclass(frozen=True)
class GrowConfig:
    """Keys of `model` that replace those of `init`."""

    family: str | None = None
    max_positions: Length | None = None
    windows: tuple[Window, ...] = ()
    rotary_base: Weight | None = None


@dataclass(frozen=True)
class ReadConfig:
    """How files become documents: the part of the `data` section that `prepare` and `vocab` take as flags."""

    encoding: str | None = None
    layout: Layout | None = None
    text_field: str | None = None
    skip_bad_records: bool = False
    drop_duplicates: bool = False


@dataclass(frozen=True)
class FieldConfig(ReadConfig):
    """Which columns of labelled data hold what, where their names do not say."""

    pair_field: str | None = None
    label_field: str | None = None
    question_field: str | None = None
    choice_fields: tuple[str, ...] = ()


@dataclass(frozen=True)
class DataConfig(FieldConfig):
    train: tuple[str, ...] = ()
    eval: tuple[str, ...] = ()
    weights: tuple[Weight, ...] = ()
    tokenizer: str | None = None

    def __post_init__(self) -> None:
        if self.weights and self.train and len(self.weights) != len(self.train):
            raise UserError(
                f"data.weights has {len(self.weights)} entries and data.train has {len(self.train)}. "
                "Give one weight for each corpus, with commas between them."
            )


@dataclass(frozen=True)
class VocabConfig:
    size: Annotated[int, Range(16)] = 30_000
    kind: VocabKind = "wordpiece"
    cased: bool = False


@dataclass(frozen=True)
class PretrainConfig:
    mask_rate: Annotated[float, Range(0.01, 1)] = 0.15
    whole_word: bool = False
    max_ngram: Count = 1
    random_share: Share = 0.1
    kept_share: Share = 0.1
    nsp: bool = True
    sop: bool = False
    short_rate: Share = 0.1
    unigram_bias: bool = False
    generator_size: Weight | None = None
    rtd_weight: Weight = 50.0
    teacher: str | None = None
    student_layers: Count | None = None
    temperature: Weight = 2.0
    soft_targets: Literal["everywhere", "masked"] = "everywhere"
    soft_weight: Amount = 5.0
    cosine_weight: Amount = 1.0
    mlm_weight: Amount = 1.0

    def __post_init__(self) -> None:
        if self.nsp and self.sop:
            raise UserError("A pair can serve only one objective. Set pretrain.nsp or pretrain.sop to false.")
        if self.teacher and self.generator_size:
            raise UserError("A run cannot both distil and detect. Unset pretrain.teacher or pretrain.generator_size.")
        if self.random_share + self.kept_share > 1:
            raise UserError("pretrain.random_share and pretrain.kept_share add up to more than 1. Lower one.")

    @property
    def pair_head(self) -> str | None:
        """The head that judges a pair of spans, if examples are pairs."""
        return "nsp" if self.nsp else "sop" if self.sop else None


@dataclass(frozen=True)
class FinetuneConfig:
    task: Literal["classify", "choice", "span", "tag"] | None = None
    labels: tuple[str, ...] = ()
    output: Literal["class", "labels", "number"] | None = None
    metric: str | None = None
    epochs: Weight | None = None
    frozen_layers: Annotated[int, Range(0)] | None = None
    feature_layers: tuple[Annotated[int, Range(-1000)], ...] = ()
    layer_decay: Weight = 1.0
    window_step: Count | None = None
    no_answer: bool | None = None
    context: bool = False


@dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["adamw", "adamw_uncorrected", "stable_adamw", "lamb", "lamb_uncorrected", "muon"] = "adamw"
    learning_rate: Amount | None = 1e-4
    warmup_fraction: Share = 0.01
    steady_fraction: Share = 0.0
    decay: Literal["linear", "cubic", "one_minus_sqrt"] = "linear"
    long_learning_rate: Amount | None = None
    long_warmup_fraction: Share = 0.1
    beta1: Share = 0.9
    beta2: Share = 0.999
    epsilon: Amount = 1e-6
    weight_decay: Amount = 0.01
    clip_norm: Weight | None = 1.0


@dataclass(frozen=True)
class TrainConfig:
    steps: Annotated[int, Range(1, 2**31)] | None = 1_000_000
    batch_size: Count = 256
    seq_len: Length = 128
    long_fraction: Share = 0.0
    long_seq_len: Length = 512
    long_batch_size: Count | None = None
    micro_batches: Count | None = None
    log_every: Count = 100
    eval_every: Count = 5_000
    eval_batches: Count = 8
    save_every: Count = 5_000
    keep_checkpoints: Count = 3
    max_skipped_in_a_row: Count = 10
    require_accelerator: bool = False
    peak_teraflops: Weight | None = None
    profile_step: Count | None = None

    @property
    def last_step(self) -> int:
        """`steps`, once a fine-tuning run has counted its examples."""
        assert self.steps
        return self.steps


@dataclass(frozen=True)
class MeshConfig:
    data: Count | None = None
    fsdp: Count | None = None
    tensor: Count | None = None


@dataclass(frozen=True)
class Config:
    seed: Annotated[int, Range(0, 2**31)] = 0
    init: str | None = None
    model: ModelConfig = field(default_factory=ModelConfig)
    grow: GrowConfig = field(default_factory=GrowConfig)
    data: DataConfig = field(default_factory=DataConfig)
    vocab: VocabConfig = field(default_factory=VocabConfig)
    pretrain: PretrainConfig = field(default_factory=PretrainConfig)
    finetune: FinetuneConfig = field(default_factory=FinetuneConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)

    def __post_init__(self) -> None:
        if not self.finetune.task and None in (self.train.steps, self.optimizer.learning_rate):
            raise UserError("Only fine-tuning can choose train.steps and optimizer.learning_rate. Set them both.")
        if not self.init and self.grow != GrowConfig():
            raise UserError("There is no model to grow. Pass --config.init=MODEL, or set the keys in `model` instead.")
        if not self.source:  # whose shape is not known yet
            self.check_shape()

    @property
    def source(self) -> str | None:
        """The model that gives this one its shape, its tokenizer and its first weights."""
        return self.init or self.pretrain.teacher

    def require_inputs(self) -> None:
        if self.init == REQUIRED or (self.finetune.task and not self.init):
            raise UserError(
                "There is no model to start from. Pass --config.init=MODEL: a work directory, a Hugging Face folder "
                f"or a hub name such as {PUBLISHED_VOCABULARY}."
            )
        if not self.data.train:
            raise UserError(
                "There is no text to train on. Pass --config.data.train=PATH: a file, folder, glob or token store."
            )

    def check_shape(self) -> None:
        if self.pretrain.unigram_bias and "vocabulary" not in self.model.biases:
            raise UserError(
                "pretrain.unigram_bias is set, and the model has no bias on its vocabulary. "
                "Set it to false, or add `vocabulary` to model.biases."
            )
        lengths = {"train.seq_len": self.train.seq_len}
        if self.train.long_fraction:
            lengths["train.long_seq_len"] = self.train.long_seq_len
        for key, length in lengths.items():
            if length > self.model.max_positions:
                other = "" if self.pretrain.teacher else f", or raise {'grow' if self.init else 'model'}.max_positions"
                raise UserError(
                    f"{key}={length} is longer than the model's {self.model.max_positions} positions. "
                    f"Set {key}={self.model.max_positions}{other}."
                )


def nearest_divisor(number: int, near: int) -> int:
    return min((n for n in range(1, number + 1) if number % n == 0), key=lambda n: abs(n - near))
