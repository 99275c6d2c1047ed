"""Reformer, as a decoder. Its layers are in `jbert.models.reformer`."""

from jbert.config import Architecture
from jbert.families import gpt2
from jbert.families.family import Family, Settings

_LAYER = "reformer.encoder.layers.{}"
_POSITIONS = "reformer.embeddings.position_embeddings"


def _read(settings: Settings) -> Settings:
    kinds = settings.get("attn_layers") or ["local", "lsh"] * 3
    shape = {"layers": len(kinds), "attention_kinds": kinds}
    shape["buckets"] = settings.get("num_buckets") or _buckets_for_full_rows(settings)
    shape["feed_forward_chunk"] = settings.get("chunk_size_feed_forward") or None
    if settings.get("axial_pos_embds", True):
        shape["axial_shape"] = rows, columns = settings.get("axial_pos_shape", (64, 64))
        shape["axial_sizes"] = settings.get("axial_pos_embds_dim", (64, 192))
        shape["max_positions"] = min(settings.get("max_position_embeddings", 4096), rows * columns)
    return shape


def _buckets_for_full_rows(settings: Settings) -> list[int]:
    """Return the bucket counts that Transformers would choose if its first row had the greatest length."""
    chunk = settings.get("lsh_attn_chunk_length") or 64
    chunks = max(settings.get("max_position_embeddings", 4096) // chunk, 1)
    power = chunks.bit_length()
    if 2**power > 2 * max(int(chunks**0.5), chunk):
        return [2 ** (power // 2), 2 ** (power - power // 2)]
    return [2**power]


def _write(config: Architecture) -> Settings:
    axes = {"axial_pos_shape": list(config.axial_shape), "axial_pos_embds_dim": list(config.axial_sizes)}
    return {
        "is_decoder": True,
        "attn_layers": config.layer_kinds,
        "attention_head_size": config.attention_size // config.heads,
        "num_buckets": list(config.buckets) if len(config.buckets) > 1 else config.buckets[0],
        "chunk_size_feed_forward": 0,  # or Transformers refuses every length that is not a multiple of it
        "lsh_attention_probs_dropout_prob": config.attention_dropout,
        "axial_pos_embds": bool(config.axial_shape),
        **(axes if config.axial_shape else {}),
    }


def _shapes(config: Architecture) -> dict[str, tuple[int, ...]]:
    if not config.axial_shape:
        return {}
    (rows, columns), sizes = config.axial_shape, config.axial_sizes
    return {"weights.0": (rows, 1, sizes[0]), "weights.1": (1, columns, sizes[1])}


FAMILY = Family(
    model_type="reformer",
    prefix="reformer",
    names={
        "encoder/embeddings/tokens": "reformer.embeddings.word_embeddings",
        "encoder/embeddings/positions": _POSITIONS + ".embedding",
        "encoder/embeddings/axis_0/embedding": _POSITIONS + ".weights.0",
        "encoder/embeddings/axis_1/embedding": _POSITIONS + ".weights.1",
        "encoder/layers/{}/attention_norm": _LAYER + ".attention.layer_norm",
        **{
            f"encoder/layers/{{}}/{name}": f"{_LAYER}.attention.self_attention.{name}"
            for name in ("query", "key", "query_key", "value")
        },
        "encoder/layers/{}/output": _LAYER + ".attention.output.dense",
        "encoder/layers/{}/output_norm": _LAYER + ".feed_forward.layer_norm",
        "encoder/layers/{}/expand": _LAYER + ".feed_forward.dense.dense",
        "encoder/layers/{}/contract": _LAYER + ".feed_forward.output.dense",
        "encoder/norm": "reformer.encoder.layer_norm",
        "lm/decoder": "lm_head.decoder",
        "lm": "lm_head",
    },
    keys={
        "hidden": "hidden_size",
        "heads": "num_attention_heads",
        "head_size": "attention_head_size",
        "feed_forward": "feed_forward_size",
        "max_positions": "max_position_embeddings",
        "local_chunk": "local_attn_chunk_length",
        "lsh_chunk": "lsh_attn_chunk_length",
        "hashes": "num_hashes",
        "activation": "hidden_act",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "local_attention_probs_dropout_prob",
        "norm_epsilon": "layer_norm_eps",
        "init_std": "initializer_range",
    },
    architectures={"ReformerModel": (), "ReformerModelWithLMHead": ("lm",)},
    defaults=dict(hidden=256, head_size=64, feed_forward=512, max_positions=4096, activation="relu"),
    traits={
        **gpt2.DECODER_TRAITS,
        "layer_type": "reversible",
        "norm_first": True,
        "tie_embeddings": False,
        "biases": ("feed_forward", "norm", "vocabulary"),
    },
    required={
        "is_decoder": True,
        **{f"{kind}_num_chunks_before": 1 for kind in ("local", "lsh")},
        **{f"{kind}_num_chunks_after": 0 for kind in ("local", "lsh")},
    },
    read=_read,
    write=_write,
    shapes=_shapes,
)
