"""T5: a pre-norm encoder-decoder with RMSNorm, a position bias and no other biases. Since 1.1 it is gated."""

from jbert.config import Architecture
from jbert.families.family import ACTIVATION_NAMES, Family, Settings, attention_names, read_activation


def _names(config: Architecture) -> dict[str, str]:
    names = {"encoder/embeddings/tokens": "shared", "seq2seq/decoder": "lm_head"}
    for stack, attentions in {"encoder": ["attention"], "decoder": ["attention", "cross_attention"]}.items():
        layer, hf_layer = f"{stack}/layers/{{}}", f"{stack}.block.{{}}.layer"
        names[f"{stack}/position_bias"] = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        names[f"{stack}/norm"] = f"{stack}.final_layer_norm"
        for number, (part, hf_part) in enumerate(zip(attentions, ["SelfAttention", "EncDecAttention"], strict=False)):
            names[f"{layer}/{part}_norm"] = f"{hf_layer}.{number}.layer_norm"
            names |= attention_names(f"{hf_layer}.{number}.{hf_part}", "q", "k", "v", "o", module=f"{layer}/{part}")
        last = f"{hf_layer}.{len(attentions)}"
        names[f"{layer}/output_norm"] = f"{last}.layer_norm"
        feed_forward = {"expand": "wi_0" if config.gated else "wi", "gate": "wi_1", "contract": "wo"}
        names |= {f"{layer}/{part}": f"{last}.DenseReluDense.{hf_part}" for part, hf_part in feed_forward.items()}
    return names


def _read(settings: Settings) -> Settings:
    kind = settings.get("feed_forward_proj", "relu")
    return {
        "gated": kind.startswith("gated-"),
        "activation": "gelu_tanh" if kind == "gated-gelu" else read_activation(kind.removeprefix("gated-")),
        "decoder_layers": settings.get("num_decoder_layers") or settings.get("num_layers", 6),
        "scale_output": settings.get("scale_decoder_outputs", settings.get("tie_word_embeddings") is not False),
    }


def _write(config: Architecture) -> Settings:
    gated = {"gelu_tanh": "gelu", "gelu": "gelu_python"}.get(config.activation, config.activation)
    return {
        "feed_forward_proj": f"gated-{gated}" if config.gated else ACTIVATION_NAMES[config.activation],
        "d_kv": config.attention_size // config.heads,
        "scale_decoder_outputs": config.scale_output,
        "is_encoder_decoder": True,
    }


def _lacking_in_4(config: Architecture) -> str | None:
    """Transformers 4 scales the decoder's output exactly when the embeddings are tied."""
    return None if config.scale_output == config.tie_embeddings else "the scale of its decoder's output"


FAMILY = Family(
    model_type="t5",
    prefix="transformer",
    names={},
    names_by_shape=_names,
    keys={
        "layers": "num_layers",
        "decoder_layers": "num_decoder_layers",
        "hidden": "d_model",
        "heads": "num_heads",
        "head_size": "d_kv",
        "feed_forward": "d_ff",
        "max_positions": "n_positions",
        "relative_buckets": "relative_attention_num_buckets",
        "relative_distance": "relative_attention_max_distance",
        "dropout": "dropout_rate",
        "norm_epsilon": "layer_norm_epsilon",
        "init_std": "initializer_range",
        "tie_embeddings": "tie_word_embeddings",
    },
    architectures={"T5Model": (), "T5ForConditionalGeneration": ("seq2seq",), "T5WithLMHeadModel": ("seq2seq",)},
    defaults=dict(
        layers=6, hidden=512, heads=8, head_size=64, feed_forward=2048, relative_buckets=32, norm_epsilon=1e-6
    ),
    traits=dict(norm_first=True, rms_norm=True, scale_scores=False, embedding_norm=False, sentence_types=0, biases=()),
    read=_read,
    write=_write,
    lacking_in_4=_lacking_in_4,
)
