"""A run's settings as frozen dataclasses, and how config files and flags become them."""

# ruff: noqa: F401
from jbert.config.config import Config
from jbert.config.model import Architecture, Compute, GrowConfig, ModelConfig
from jbert.config.sections import (
    DataConfig,
    DistillConfig,
    ElectraConfig,
    FieldConfig,
    FinetuneConfig,
    MeshConfig,
    MlmConfig,
    NoKeys,
    OptimizerConfig,
    PermutationConfig,
    PretrainConfig,
    ReadConfig,
    Seq2SeqConfig,
    SpanCorruptionConfig,
    TrainConfig,
    TuningConfig,
    VocabConfig,
)
