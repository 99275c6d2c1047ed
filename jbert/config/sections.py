"""Every setting, with its type, range and default. docs/configuration.md says what each one means."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from jbert.config.values import (
    Amount,
    ChoiceLabels,
    Count,
    Decimal,
    Layout,
    Length,
    OptimizerName,
    Output,
    Range,
    Share,
    VocabKind,
    Weight,
    parse_directions,
)
from jbert.errors import UserError

PUBLISHED_VOCABULARY, PUBLISHED_VOCABULARY_SIZE = "google-bert/bert-base-uncased", 30_522
REQUIRED = "required"  # the value of `init` in a config that needs a model to start from
BY_MODEL = "by_model"  # the value of `pretrain.mask_rate` that leaves it to the model in `init`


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
    """Which columns of labelled data hold what, and in which notation, where the data does not say."""

    pair_field: str | None = None
    label_field: str | None = None
    question_field: str | None = None
    choice_fields: tuple[str, ...] = ()
    choice_labels: ChoiceLabels | None = None
    decimal: Decimal | None = None


@dataclass(frozen=True)
class DataConfig(FieldConfig):
    """The `data` section: what to train on, what to hold out, and how to read it."""

    train: tuple[str, ...] = ()
    eval: tuple[str, ...] = ()
    test: tuple[str, ...] = ()
    weights: tuple[Amount, ...] = ()
    temperature: Amount | None = None
    tokenizer: str | None = None
    order: Literal["random", "blocks"] | None = None
    control_codes: bool = False
    codes: tuple[str, ...] = ()
    code_field: str | None = None
    directions: tuple[str, ...] = ()
    keep_overlap: bool = False
    any_vocabulary: bool = False

    @property
    def has_codes(self) -> bool:
        return bool(self.control_codes or self.codes or self.code_field)

    def __post_init__(self) -> None:
        if self.codes and self.train and not self.code_field and len(self.codes) != len(self.train):
            raise UserError(
                f"data.codes has {len(self.codes)} entries and data.train has {len(self.train)}. "
                "Give one code for each corpus, with commas between them."
            )
        if len(set(self.codes)) < len(self.codes):
            raise UserError("data.codes names a code twice. Give each corpus its own, or put those in one folder.")
        parse_directions(self.directions)
        key, unit = ("directions", "direction") if self.directions else ("train", "corpus")
        weighed = self.directions or self.train
        if self.weights and weighed and len(self.weights) != len(weighed):
            raise UserError(
                f"data.weights has {len(self.weights)} entries and data.{key} has {len(weighed)}. "
                f"Give one weight for each {unit}, with commas between them."
            )
        if self.weights and not any(self.weights):
            raise UserError("Every entry of data.weights is 0, so there is nothing to read. Make one of them positive.")


@dataclass(frozen=True)
class VocabConfig:
    """The `vocab` section: the vocabulary to learn, if no tokenizer is given or if `learn` asks for it."""

    size: Annotated[int, Range(16)] = 30_000
    kind: VocabKind = "wordpiece"
    cased: bool = False
    learn: bool = False
    add_special: bool = False


@dataclass(frozen=True)
class MaskConfig:
    """The keys of `pretrain` that choose the tokens to predict. A multi-task run's MLM has only these."""

    mask_rate: Annotated[float, Range(0.01, 1)] = 0.15
    whole_word: bool = False
    max_ngram: Count = 1


@dataclass(frozen=True)
class MlmConfig(MaskConfig):
    """The keys of `pretrain` that every masked task has."""

    random_share: Share = 0.1
    kept_share: Share = 0.1
    nsp: bool = True
    sop: bool = False
    short_rate: Share = 0.1
    split_rate: Share = 0.0
    unigram_bias: bool = False
    mlm_weight: Amount = 1.0
    repeat_weight: Amount = 0.0
    masking: str | None = None

    def __post_init__(self) -> None:
        if self.nsp and self.sop:
            raise UserError("A pair can serve only one objective. Set pretrain.nsp or pretrain.sop to false.")
        if self.split_rate and self.pair_head:
            raise UserError(
                f"With pretrain.{self.pair_head}, examples are already pairs. Set pretrain.split_rate to 0."
            )
        if self.random_share + self.kept_share > 1:
            raise UserError("pretrain.random_share and pretrain.kept_share add up to more than 1. Lower one.")

    @property
    def pair_head(self) -> str | None:
        """The head that classifies a pair of spans, if examples are pairs."""
        if self.nsp:
            return "nsp"
        return "sop" if self.sop else None


@dataclass(frozen=True)
class ElectraConfig(MlmConfig):
    """The keys of `pretrain` that ELECTRA reads."""

    generator_size: Weight | None = None
    generator_depth: Weight = 1.0
    disentangled_embeddings: bool = False
    rtd_weight: Weight = 50.0


@dataclass(frozen=True)
class DistillConfig(MlmConfig):
    """The keys of `pretrain` that distillation reads."""

    teacher: str | None = None
    student_layers: Count | None = None
    temperature: Weight = 2.0
    soft_targets: Literal["everywhere", "masked"] = "everywhere"
    soft_weight: Amount = 5.0
    cosine_weight: Amount = 1.0


@dataclass(frozen=True)
class PermutationConfig(MaskConfig):
    """The keys of `pretrain` that permutation language modelling reads."""

    short_rate: Share = 0.1
    memory: Annotated[int, Range(0)] = 0


@dataclass(frozen=True)
class NoKeys:
    """The config of a task that reads no key of its section."""


@dataclass(frozen=True)
class SpanCorruptionConfig:
    """The keys of `pretrain` that T5's span corruption reads."""

    mask_rate: Annotated[float, Range(0.01, 1)] = 0.15
    mean_span: Annotated[float, Range(1)] = 3.0


@dataclass(frozen=True)
class PretrainConfig(DistillConfig, ElectraConfig, PermutationConfig, SpanCorruptionConfig):
    """The `pretrain` section. A task gets only its own part of it."""

    task: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.teacher and self.generator_size:
            raise UserError("A run cannot both distil and detect. Unset pretrain.teacher or pretrain.generator_size.")


@dataclass(frozen=True)
class TuningConfig:
    """The keys of `finetune` that every fine-tuning task has: which layers learn, how fast, and the LM loss."""

    frozen_layers: Annotated[int, Range(0)] | None = None
    feature_layers: tuple[Annotated[int, Range(-1000)], ...] = ()
    layer_decay: Weight = 1.0
    lm_weight: Amount | None = None


@dataclass(frozen=True)
class EmbeddingConfig(TuningConfig):
    """The keys of `finetune` that an embedding model reads. A reranker reads the first three too."""

    negatives: Annotated[int, Range(0)] | None = None
    miner: str | None = None
    teacher: str | None = None
    pooling: Literal["mean", "cls", "max", "lasttoken"] | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None
    scale: Weight = 20.0
    sizes: tuple[Count, ...] = ()


@dataclass(frozen=True)
class FinetuneConfig(EmbeddingConfig):
    """The `finetune` section. A task gets only the keys that its own config names."""

    task: str | None = None
    labels: tuple[str, ...] = ()
    output: Output | None = None
    metric: str | None = None
    epochs: Weight | None = None
    window_step: Count | None = None
    no_answer: bool | None = None
    context: bool = False
    class_weights: tuple[str, ...] = ()
    patience: Count | None = None


@dataclass(frozen=True)
class SubtaskConfig:
    """An entry of `tasks`: one of several that train one encoder."""

    task: str | None = None
    weight: Amount = 1.0
    batch_size: Count | None = None
    seq_len: Length | None = None
    data: DataConfig = field(default_factory=DataConfig)
    finetune: FinetuneConfig = field(default_factory=FinetuneConfig)
    pretrain: MaskConfig = MaskConfig()


@dataclass(frozen=True)
class Seq2SeqConfig:
    """The `seq2seq` section: training on pairs of texts, and how the model then generates."""

    label_smoothing: Share = 0.0
    prefix: str | None = None
    max_ratio: Annotated[float, Range(1)] = 3.0
    reconstruction: Share | None = None
    beams: Count = 4
    length_penalty: Amount = 1.0


@dataclass(frozen=True)
class OptimizerConfig:
    """The `optimizer` section: the update rule and its learning-rate schedule."""

    name: OptimizerName = "adamw"
    learning_rate: Amount | None = 1e-4
    warmup_fraction: Share = 0.01
    steady_fraction: Share = 0.0
    decay: Literal["linear", "cubic", "sqrt", "one_minus_sqrt", "cosine", "inverse_sqrt", "constant"] = "linear"
    long_learning_rate: Amount | None = None
    long_warmup_fraction: Share = 0.1
    beta1: Share = 0.9
    beta2: Share = 0.999
    epsilon: Amount = 1e-6
    weight_decay: Amount = 0.01
    clip_norm: Weight | None = 1.0
    spike_factor: Annotated[float, Range(1)] | None = None

    def __post_init__(self) -> None:
        warmups = {"warmup_fraction": self.warmup_fraction}
        if self.long_learning_rate is not None:
            warmups["long_warmup_fraction"] = self.long_warmup_fraction
        for key, warmup in warmups.items():
            if round(warmup + self.steady_fraction, 9) > 1:
                raise UserError(
                    f"optimizer.{key}={warmup:g} and optimizer.steady_fraction={self.steady_fraction:g} add up to "
                    "more than the whole run. Lower one."
                )


@dataclass(frozen=True)
class TrainConfig:
    """The `train` section: the steps, their batches, and how often to log, evaluate and save."""

    steps: Annotated[int, Range(1, 2**31)] | None = 1_000_000
    extended_at: tuple[Count, ...] = ()
    earlier_steps: tuple[Count, ...] = ()
    embedding_steps: Annotated[int, Range(0, 2**31)] = 0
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
    keep_every: Count | None = None
    average_checkpoints: Count = 1
    max_skipped_in_a_row: Count = 10
    watchdog_seconds: Annotated[float, Range(1)] | None = 120.0
    require_accelerator: bool = False
    peak_teraflops: Weight | None = None
    profile_step: Count | None = None
    wandb: str | None = None
    mlflow: str | None = None

    def __post_init__(self) -> None:
        is_paired = len(self.extended_at) == len(self.earlier_steps)
        is_rising = list(self.extended_at) == sorted(set(self.extended_at))
        if not (is_paired and is_rising and all(step <= planned for step, planned in self.extensions)):
            raise UserError(
                "train.extended_at and train.earlier_steps do not describe a run that was made longer. "
                "Leave both unset, as a run fills them in when train.steps is raised."
            )

    @property
    def extensions(self) -> list[tuple[int, int]]:
        """Each step at which the run was made longer, with the number of steps that it had until then."""
        return list(zip(self.extended_at, self.earlier_steps, strict=True))

    @property
    def last_step(self) -> int:
        """The number of steps, which a fine-tuning run knows only once it has counted its examples."""
        assert self.steps
        return self.steps

    @property
    def averaged_steps(self) -> list[int]:
        """The steps whose checkpoints are averaged: the last, and regular saves before it, but no interruption's."""
        regular = range(self.save_every, self.last_step, self.save_every)
        return [*regular[max(len(regular) - self.average_checkpoints + 1, 0) :], self.last_step]


@dataclass(frozen=True)
class MeshConfig:
    """The `mesh` section: how many devices lie along each axis."""

    data: Count | None = None
    fsdp: Count | None = None
    tensor: Count | None = None
