"""Longformer: RoBERTa with a sliding window in each layer, and global tokens with projections of their own."""

from jbert.config import Architecture
from jbert.families import bert, roberta

_ATTENTION = "longformer.encoder.layer.{}.attention.self"


def _write(config: Architecture) -> dict[str, list[int]]:
    """Every layer of theirs has a window."""
    return {"attention_window": [window or 2 * config.max_positions for window in config.layer_windows]}


FAMILY = roberta.FAMILY._replace(
    model_type="longformer",
    prefix="longformer",
    names={
        **bert.encoder_names("longformer"),
        "encoder/layers/{}/attention/global_query": _ATTENTION + ".query_global",
        "encoder/layers/{}/attention/global_key": _ATTENTION + ".key_global",
        "encoder/layers/{}/attention/global_value": _ATTENTION + ".value_global",
        **roberta.HEAD_NAMES,
    },
    architectures=bert.architectures("Longformer"),
    traits={"mlm_activation": "gelu", "global_tokens": True},
    read=lambda settings: {"windows": settings.get("attention_window", 512)},
    write=_write,
)
