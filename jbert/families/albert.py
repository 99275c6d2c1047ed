"""ALBERT: narrow embeddings, and layers that share their parameters in groups."""

from jbert.families import bert
from jbert.families.family import Family, Settings, attention_names

_LAYER = "albert.encoder.albert_layer_groups.{}.albert_layers.{}"


def _read(settings: Settings) -> Settings:
    """Count the layers. Each of Transformers' runs a whole group."""
    return {"layers": settings.get("num_hidden_layers", 12) * settings.get("inner_group_num", 1)}


FAMILY = Family(
    model_type="albert",
    prefix="albert",
    names={
        **bert.embedding_names("albert"),
        "encoder/projection": "albert.encoder.embedding_hidden_mapping_in",
        **attention_names(_LAYER + ".attention", "query", "key", "value", "dense"),
        "encoder/layers/{}/attention_norm": _LAYER + ".attention.LayerNorm",
        "encoder/layers/{}/expand": _LAYER + ".ffn",
        "encoder/layers/{}/contract": _LAYER + ".ffn_output",
        "encoder/layers/{}/output_norm": _LAYER + ".full_layer_layer_norm",
        "encoder/pooler/dense": "albert.pooler",
        "mlm/dense": "predictions.dense",
        "mlm/norm": "predictions.LayerNorm",
        "mlm/decoder": "predictions.decoder",
        "mlm": "predictions",
        "sop/dense": "sop_classifier.classifier",
        **bert.TASK_NAMES,
    },
    keys={
        **bert.KEYS,
        "embedding_size": "embedding_size",
        "layer_groups": "num_hidden_groups",
        "group_depth": "inner_group_num",
    },
    architectures=bert.architectures("Albert") | {"AlbertForPreTraining": ("mlm", "sop")},
    defaults=dict(
        hidden=4096, heads=64, feed_forward=16_384, embedding_size=128, layer_groups=1, activation="gelu_tanh"
    ),
    required=bert.REQUIRED,
    read=_read,
    write=lambda config: {"num_hidden_layers": config.layers // config.group_depth},
    numbers=lambda config, block: divmod(block, config.group_depth),
)
