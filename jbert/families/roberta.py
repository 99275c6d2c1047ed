"""RoBERTa, and the families that vary it: XLM-R, CamemBERT, Longformer and MPNet."""

from jbert.families import bert
from jbert.families.family import Family, attention_names

_HEAD_NAMES = {
    "mlm/dense": "lm_head.dense",
    "mlm/norm": "lm_head.layer_norm",
    "mlm/decoder": "lm_head.decoder",
    "mlm": "lm_head",
    **bert.TASK_NAMES,
}
CLASSIFIER_NAMES = {"encoder/pooler/dense": "classifier.dense", "classify/dense": "classifier.out_proj"}

FAMILY = Family(
    model_type="roberta",
    prefix="roberta",
    names=bert.encoder_names("roberta") | _HEAD_NAMES,
    names_by_head={"classify": CLASSIFIER_NAMES},
    keys=bert.KEYS,
    architectures=bert.architectures("Roberta"),
    defaults={"feed_forward": 3072, "max_positions": 512},
    traits={"mlm_activation": "gelu"},
    required=bert.REQUIRED,
    counts_from_padding=True,
)

# These two differ from RoBERTa only in their tokenizers.
XLM_ROBERTA = FAMILY._replace(model_type="xlm-roberta", architectures=bert.architectures("XLMRoberta"))
CAMEMBERT = FAMILY._replace(model_type="camembert", architectures=bert.architectures("Camembert"))

# Longformer has a sliding window in every layer, and separate projections for its global tokens.
LONGFORMER = FAMILY._replace(
    model_type="longformer",
    prefix="longformer",
    names={
        **bert.encoder_names("longformer"),
        "encoder/layers/{}/attention/global_query": "longformer.encoder.layer.{}.attention.self.query_global",
        "encoder/layers/{}/attention/global_key": "longformer.encoder.layer.{}.attention.self.key_global",
        "encoder/layers/{}/attention/global_value": "longformer.encoder.layer.{}.attention.self.value_global",
        **_HEAD_NAMES,
    },
    architectures=bert.architectures("Longformer"),
    traits={"mlm_activation": "gelu", "global_tokens": True},
    read=lambda settings: {"windows": settings.get("attention_window", 512)},
    write=lambda config: {"attention_window": [window or 2 * config.max_positions for window in config.layer_windows]},
)

# MPNet has T5's position bias beside the learnt positions.
_MPNET_UNUSED_POSITIONS = 2
MPNET = Family(
    model_type="mpnet",
    prefix="mpnet",
    names={
        **bert.encoder_names("mpnet"),
        **attention_names("mpnet.encoder.layer.{}.attention.attn", "q", "k", "v", "o"),
        "encoder/layers/{}/attention_norm": "mpnet.encoder.layer.{}.attention.LayerNorm",
        "encoder/position_bias": "mpnet.encoder.relative_attention_bias",
        **_HEAD_NAMES,
    },
    names_by_head=FAMILY.names_by_head,
    keys=bert.KEYS_WITHOUT_TYPES,
    architectures=bert.architectures("MPNet"),
    defaults={"feed_forward": 3072},
    traits={"mlm_activation": "gelu", "sentence_types": 0, "relative_buckets": 32},
    required={"relative_attention_num_buckets": 32},
    read=lambda settings: {"max_positions": settings.get("max_position_embeddings", 512) - _MPNET_UNUSED_POSITIONS},
    write=lambda config: {"max_position_embeddings": config.max_positions + _MPNET_UNUSED_POSITIONS},
    unused_positions=_MPNET_UNUSED_POSITIONS,
    pad_id=1,
)
