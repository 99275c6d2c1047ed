"""BART, a post-norm encoder-decoder with learnt positions, and Marian, which shares its names."""

from jbert.config import Architecture
from jbert.errors import UserError
from jbert.families.family import Family, Settings, attention_names

_TRAITS = {"sentence_types": 0, "norm_epsilon": 1e-5, "biases": ("attention", "feed_forward", "norm", "vocabulary")}
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")


def _stack_names(stack: str) -> dict[str, str]:
    layer, hf_layer = stack + "/layers/{}", f"model.{stack}.layers.{{}}"
    return {
        f"{stack}/embeddings/positions": f"model.{stack}.embed_positions",
        f"{stack}/embeddings/norm": f"model.{stack}.layernorm_embedding",
        f"{layer}/attention_norm": f"{hf_layer}.self_attn_layer_norm",
        **attention_names(f"{hf_layer}.self_attn", *_PROJECTIONS, module=f"{layer}/attention"),
        f"{layer}/cross_attention_norm": f"{hf_layer}.encoder_attn_layer_norm",
        **attention_names(f"{hf_layer}.encoder_attn", *_PROJECTIONS, module=f"{layer}/cross_attention"),
        f"{layer}/output_norm": f"{hf_layer}.final_layer_norm",
        f"{layer}/expand": f"{hf_layer}.fc1",
        f"{layer}/contract": f"{hf_layer}.fc2",
    }


def _read(settings: Settings) -> Settings:
    for key, default in {"attention_heads": 16, "ffn_dim": 4096}.items():
        if settings.get(f"encoder_{key}", default) != settings.get(f"decoder_{key}", default):
            raise UserError(f"Its encoder_{key} and decoder_{key} differ. Pass another model.")
    return {}


def _write(config: Architecture) -> Settings:
    return {"decoder_attention_heads": config.heads, "decoder_ffn_dim": config.inner_size, "is_encoder_decoder": True}


FAMILY = Family(
    model_type="bart",
    prefix="model",
    names={
        "encoder/embeddings/tokens": "model.shared",
        **_stack_names("encoder"),
        **_stack_names("decoder"),
        "seq2seq/bias": "final_logits_bias",
    },
    keys={
        "layers": "encoder_layers",
        "decoder_layers": "decoder_layers",
        "hidden": "d_model",
        "heads": "encoder_attention_heads",
        "feed_forward": "encoder_ffn_dim",
        "max_positions": "max_position_embeddings",
        "activation": "activation_function",
        "scale_embeddings": "scale_embedding",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "init_std": "init_std",
    },
    architectures={"BartModel": (), "BartForConditionalGeneration": ("seq2seq",)},
    defaults=dict(decoder_layers=12, hidden=1024, heads=16, feed_forward=4096, max_positions=1024, attention_dropout=0),
    traits=_TRAITS | {"decoder_start": "eos"},
    required={"tie_word_embeddings": True},  # or else each stack has separate embeddings
    read=_read,
    write=_write,
    unused_positions=2,
    optional=("final_logits_bias",),
    shapes=lambda config: {"final_logits_bias": (1, -1)},
)

# Marian is the original Transformer, with sinusoids and no norm on its embeddings. It starts from the padding token.
MARIAN = FAMILY._replace(
    model_type="marian",
    architectures={"MarianModel": (), "MarianMTModel": ("seq2seq",)},
    traits=_TRAITS | {"sinusoids": True, "embedding_norm": False, "decoder_start": "frozen_pad"},
    required={**FAMILY.required, "share_encoder_decoder_embeddings": True},
)
