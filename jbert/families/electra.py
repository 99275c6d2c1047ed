"""ELECTRA: BERT's encoder, as a discriminator or as the generator that trains it."""

from jbert.families import bert, roberta
from jbert.families.family import Family, Settings


def _read(settings: Settings) -> Settings:
    size = settings.get("embedding_size", 128)
    return {"embedding_size": None if size == settings.get("hidden_size", 256) else size}


FAMILY = Family(
    model_type="electra",
    prefix="electra",
    names={
        **bert.encoder_names("electra"),
        "encoder/projection": "electra.embeddings_project",
        "mlm/dense": "generator_predictions.dense",
        "mlm/norm": "generator_predictions.LayerNorm",
        "mlm/decoder": "generator_lm_head",
        "mlm": "generator_lm_head",
        "rtd/hidden": "discriminator_predictions.dense",
        "rtd/dense": "discriminator_predictions.dense_prediction",
        **bert.TASK_NAMES,
    },
    names_by_head={
        "classify": roberta.CLASSIFIER_NAMES,
        "choice": {"encoder/pooler/dense": "sequence_summary.summary"},
    },
    keys=bert.KEYS,
    architectures=bert.architectures("Electra") | {"ElectraForPreTraining": ("rtd",)},
    defaults={"hidden": 256, "heads": 4, "feed_forward": 1024},
    traits={"mlm_activation": "gelu", "pooler_activation": "gelu"},
    required=bert.REQUIRED | {"summary_type": "first", "summary_use_proj": True, "summary_activation": "gelu"},
    read=_read,
    write=lambda config: {"embedding_size": config.embedding_size or config.hidden},
)
