"""ModernBERT: rotary positions, pre-norm, GeGLU, few biases, and local and global layers in turn."""

from jbert.config import Architecture
from jbert.errors import UserError
from jbert.families import bert
from jbert.families.family import Family, Settings, attention_names

_LAYER = "model.layers.{}"
_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_BIASES = {
    "attention": "attention_bias",
    "feed_forward": "mlp_bias",
    "norm": "norm_bias",
    "head": "classifier_bias",
    "vocabulary": "decoder_bias",
}


def _read(settings: Settings) -> Settings:
    """Read the layers' kinds and the rotary bases, in the spelling of Transformers 4 or 5."""
    kinds = settings.get("layer_types") or [_GLOBAL, *[_LOCAL] * (settings.get("global_attn_every_n_layers", 3) - 1)]
    rotary = {kind: (settings.get("rope_parameters") or {}).get(kind) or {} for kind in (_GLOBAL, _LOCAL)}
    if settings.get("rope_scaling") or any(rope.get("rope_type", "default") != "default" for rope in rotary.values()):
        raise UserError("Its rotary positions are scaled. Pass a model with plain ones.")
    return {
        "windows": [settings.get("local_attention", 128) if kind == _LOCAL else 0 for kind in kinds],
        "rotary_base": rotary[_GLOBAL].get("rope_theta", settings.get("global_rope_theta", 160_000)),
        "window_rotary_base": rotary[_LOCAL].get("rope_theta", settings.get("local_rope_theta", 10_000)),
        "biases": [part for part, hf_key in _BIASES.items() if settings.get(hf_key, part == "vocabulary")],
    }


def _global_period(config: Architecture) -> int | None:
    """Return n if the global layers are the multiples of n, which is the only pattern that Transformers 4 knows."""
    windows = config.layer_windows
    period = [*windows[1:], 0].index(0) + 1
    return period if all(bool(window) == bool(layer % period) for layer, window in enumerate(windows)) else None


def _write(config: Architecture) -> Settings:
    windows = config.layer_windows
    bases = {_GLOBAL: config.rotary_base or 160_000, _LOCAL: config.window_rotary_base or config.rotary_base or 10_000}
    return {
        "layer_types": [_LOCAL if window else _GLOBAL for window in windows],
        "local_attention": max(windows) or 128,
        "rope_parameters": {kind: {"rope_type": "default", "rope_theta": float(base)} for kind, base in bases.items()},
        "global_attn_every_n_layers": _global_period(config),  # None is written too, as an absent key would mean 3
        "global_rope_theta": float(bases[_GLOBAL]),
        "local_rope_theta": float(bases[_LOCAL]),
        "embedding_dropout": config.dropout,
        **{hf_key: part in config.biases for part, hf_key in _BIASES.items()},
    }


FAMILY = Family(
    model_type="modernbert",
    prefix="model",
    names={
        "encoder/embeddings/tokens": "model.embeddings.tok_embeddings",
        "encoder/embeddings/norm": "model.embeddings.norm",
        "encoder/layers/{}/attention_norm": _LAYER + ".attn_norm",
        **attention_names(_LAYER + ".attn", "Wqkv#1/3", "Wqkv#2/3", "Wqkv#3/3", "Wo"),
        "encoder/layers/{}/output_norm": _LAYER + ".mlp_norm",
        "encoder/layers/{}/expand": _LAYER + ".mlp.Wi#1/2",
        "encoder/layers/{}/gate": _LAYER + ".mlp.Wi#2/2",
        "encoder/layers/{}/contract": _LAYER + ".mlp.Wo",
        "encoder/norm": "model.final_norm",
        "encoder/pooler/dense": "head.dense",
        "encoder/pooler/norm": "head.norm",
        "mlm/decoder": "decoder",
        "mlm": "decoder",
        **dict.fromkeys(bert.TASK_NAMES, "classifier"),
    },
    keys={
        **bert.KEYS_WITHOUT_TYPES,
        "activation": "hidden_activation",
        "pooler_activation": "classifier_activation",
        "pooling": "classifier_pooling",
        "dropout": "mlp_dropout",
        "attention_dropout": "attention_dropout",
        "norm_epsilon": "norm_eps",
    },
    architectures=bert.architectures("ModernBert"),
    defaults=dict(layers=22, feed_forward=1152, max_positions=8192, norm_epsilon=1e-5, pooler_activation="gelu"),
    traits={"sentence_types": 0, "norm_first": True, "gated": True, "head_block": True},
    read=_read,
    write=_write,
    lacking_in_4=lambda config: None if _global_period(config) else "its order of local and global layers",
)
