"""A run's whole config: what follows from its sections together, and which of their values cannot go together."""

import dataclasses
from dataclasses import dataclass, field
from typing import Annotated

from jbert.config.model import Architecture, GrowConfig, ModelConfig
from jbert.config.sections import (
    MULTITASK,
    PUBLISHED_VOCABULARY,
    REQUIRED,
    CausalConfig,
    DataConfig,
    EmbeddingConfig,
    FinetuneConfig,
    MeshConfig,
    MiningConfig,
    OptimizerConfig,
    PermutationConfig,
    PretrainConfig,
    Seq2SeqConfig,
    SpanCorruptionConfig,
    SubtaskConfig,
    TrainConfig,
    TuningConfig,
    VocabConfig,
)
from jbert.config.values import Range, Template
from jbert.errors import UserError

RUN_KEYS = ("task", "metric", "epochs", "patience")  # of `finetune`, those that the run reads, whatever its task

_LEARNERS = {"lm": "a decoder", "plm": "an XLNet", "span_corruption": "a T5", "seq2seq": "an encoder-decoder"}


@dataclass(frozen=True)
class Config:
    """All settings of a run."""

    seed: Annotated[int, Range(0, 2**31)] = 0
    init: str | None = None
    model: ModelConfig = field(default_factory=ModelConfig)
    grow: GrowConfig = field(default_factory=GrowConfig)
    data: DataConfig = field(default_factory=DataConfig)
    vocab: VocabConfig = field(default_factory=VocabConfig)
    pretrain: PretrainConfig = field(default_factory=PretrainConfig)
    finetune: FinetuneConfig = field(default_factory=FinetuneConfig)
    seq2seq: Seq2SeqConfig = field(default_factory=Seq2SeqConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
    tasks: dict[str, SubtaskConfig] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.finetune.task and None in (self.train.steps, self.optimizer.learning_rate):
            raise UserError("Only fine-tuning can choose train.steps and optimizer.learning_rate. Set them both.")
        if not self.init and self.grow != GrowConfig():
            raise UserError("There is no model to grow. Pass --config.init=MODEL, or set the keys in `model` instead.")
        if self.tasks and self.task != MULTITASK:
            raise UserError("Only --config=finetune/multitask trains several tasks. Pass that, or unset `tasks`.")
        if not self.source:  # whose shape is not known yet
            self.check_shape()

    @property
    def task(self) -> str:
        """The name in `jbert.tasks.TASKS`. In pre-training, the model, a generator or a teacher says which."""
        pretrain = self.pretrain
        if self.finetune.task:
            return self.finetune.task
        if self.model.decoder_layers:
            return "span_corruption" if self.model.relative_buckets and not self.data.directions else "seq2seq"
        if self.model.causal:
            return "lm"
        if self.model.layer_type == "relative":
            return "plm"
        if pretrain.generator_size:
            return "electra"
        return "distill" if pretrain.teacher and (pretrain.soft_weight or pretrain.cosine_weight) else "mlm"

    @property
    def template(self) -> Template:
        """How the run lays out a text. A decoder that is fine-tuned needs a start, and a border inside a pair."""
        if self.model.decoder_layers:
            return "cls_first" if self.model.decoder_start == "eos" else "ended"
        if self.model.causal:
            return "started" if self.finetune.task else "plain"
        return "cls_last" if self.model.layer_type == "relative" else "cls_first"

    @property
    def source(self) -> str | None:
        """The model that gives this one its shape, its tokenizer and its first weights."""
        return self.init or self.pretrain.teacher

    def with_shape_of(self, other: Architecture) -> "Config":
        """This run, on the model that `source` has turned out to be."""
        config = dataclasses.replace(self, model=self.model.with_shape_of(other))
        if config.task == "seq2seq" != self.task:
            raise UserError(f"{self.source} trains on pairs of texts here. Pass --config=finetune/seq2seq.")
        if self.task in _LEARNERS and config.task != self.task:
            raise UserError(
                f"This config pre-trains {_LEARNERS[self.task]}, and {self.source} is another kind of model. "
                "Pass --config=continue, which trains any model by its own objective."
            )
        config.check_shape()
        return config

    def require_inputs(self) -> None:
        if self.init == REQUIRED or (self.finetune.task and not self.init):
            raise UserError(
                "There is no model to start from. Pass --config.init=MODEL: a work directory, a Hugging Face folder "
                f"or a hub name such as {PUBLISHED_VOCABULARY}."
            )
        if not self.data.train and self.task == "seq2seq":
            raise UserError(
                "There are no pairs to train on. Pass --config.data.train=PREFIX with --config.data.directions=en-de "
                "for the files PREFIX.en and PREFIX.de, or --config.data.train=TABLE."
            )
        if not self.data.train and self.task != MULTITASK:
            raise UserError(
                "There is no text to train on. Pass --config.data.train=PATH: a file, folder, glob or token store."
            )

    def check_shape(self) -> None:
        self._refuse_unused_keys()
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

    def _refuse_unused_keys(self) -> None:
        if self.data.has_codes and self.task != "lm":
            raise UserError(
                "Only a decoder's pre-training has control codes. "
                "Unset data.control_codes, data.codes and data.code_field."
            )
        if self.finetune.lm_weight and not self.model.causal:
            raise UserError("Only a decoder has a language-model loss in fine-tuning. Unset finetune.lm_weight.")
        if self.data.order and (self.finetune.task or self.task == "seq2seq"):
            raise UserError("Only pre-training on a corpus has a choice of order. Unset data.order.")
        if self.finetune.patience and not self.finetune.task and self.task != "seq2seq":
            raise UserError("Pre-training has no metric to stop by. Unset finetune.patience.")
        if self.finetune.class_weights and self.task not in ("classify", "tag"):
            raise UserError("Only `classify` and `tag` have classes to weigh. Unset finetune.class_weights.")
        if self.pretrain.memory and self.task != "plm":
            raise UserError("Only XLNet's pre-training has a memory. Set pretrain.memory=0.")
        if self.pretrain.mean_span != PretrainConfig.mean_span and self.task != "span_corruption":
            raise UserError("Only T5's pre-training has a mean span. Set pretrain.mean_span=3.")
        self._refuse_unused_pair_keys()
        self._refuse_unused_search_keys()
        if self.task not in _LEARNERS or self.finetune.task:
            return
        used = vars({"plm": PermutationConfig, "span_corruption": SpanCorruptionConfig}.get(self.task, CausalConfig)())
        for key, neutral in vars(PretrainConfig(nsp=False)).items():
            if key not in used and getattr(self.pretrain, key) != neutral:
                raise UserError(
                    f"pretrain.{key} has no meaning for {_LEARNERS[self.task]}. Pass --config.pretrain.{key}={neutral}."
                )

    def _refuse_unused_pair_keys(self) -> None:
        if self.finetune.task and self.source and (self.task == "seq2seq") != bool(self.model.decoder_layers):
            if self.model.decoder_layers:
                raise UserError(
                    f"{self.source} is an encoder-decoder, which writes texts. Pass --config=finetune/seq2seq."
                )
            raise UserError(f"{self.source} is not an encoder-decoder. Start from one, such as google-t5/t5-small.")
        if self.task != "seq2seq":
            if self.data.directions or self.seq2seq != Seq2SeqConfig():
                raise UserError(
                    "This run does not train on pairs of texts. Unset data.directions and the seq2seq keys."
                )
            return
        unused = {f"finetune.{key}": (getattr(self.finetune, key), own) for key, own in vars(FinetuneConfig()).items()}
        for key in ("layout", "label_field", "question_field", "choice_fields", "choice_labels", "decimal"):
            unused[f"data.{key}"] = getattr(self.data, key), getattr(DataConfig, key)
        unused["train.long_fraction"] = self.train.long_fraction, 0
        if not self.data.directions:
            unused["data.weights"] = self.data.weights, ()
            unused["seq2seq.reconstruction"] = self.seq2seq.reconstruction or 0, 0
        if not self.is_translation:
            unused["seq2seq.max_ratio"] = self.seq2seq.max_ratio, Seq2SeqConfig.max_ratio
        for key, (value, neutral) in unused.items():
            if value != neutral and key.removeprefix("finetune.") not in RUN_KEYS:
                hint = " The target's column is data.pair_field." if key == "data.label_field" else ""
                raise UserError(f"{key} has no meaning for these pairs of texts. Leave it unset.{hint}")

    def _refuse_unused_search_keys(self) -> None:
        own = vars({"embed": EmbeddingConfig, "rerank": MiningConfig}.get(self.task, TuningConfig)())
        unused = [f"finetune.{key}" for key in vars(EmbeddingConfig()) if key not in own]
        if self.task in ("embed", "rerank"):
            unused += ["finetune.window_step", "finetune.no_answer", "finetune.context"]
            unused += ["data.question_field", "data.choice_fields", "data.choice_labels"]
        if self.task == "embed":
            unused += ["finetune.labels", "finetune.output", "finetune.feature_layers", "finetune.lm_weight"]
        for section, key in (name.split(".") for name in unused):
            if getattr(values := getattr(self, section), key) != getattr(type(values), key):
                raise UserError(f"{section}.{key} has no meaning for the task `{self.task}`. Leave it unset.")

    @property
    def is_translation(self) -> bool:
        """Whether a pair's two texts say the same, and so have like lengths."""
        return bool(self.data.directions) or not self.finetune.task
