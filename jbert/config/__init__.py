"""Settings: frozen sections, and how config files and flags become them."""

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

__all__ = [
    "Architecture",
    "Compute",
    "Config",
    "DataConfig",
    "DistillConfig",
    "ElectraConfig",
    "FieldConfig",
    "FinetuneConfig",
    "GrowConfig",
    "MeshConfig",
    "MlmConfig",
    "ModelConfig",
    "NoKeys",
    "OptimizerConfig",
    "PermutationConfig",
    "PretrainConfig",
    "ReadConfig",
    "Seq2SeqConfig",
    "SpanCorruptionConfig",
    "TrainConfig",
    "TuningConfig",
    "VocabConfig",
]
