"""GPT-2, a pre-norm decoder with learnt positions, and its relatives GPT and CTRL."""

from jbert.config import Architecture
from jbert.families.family import Family, Settings, attention_names

DECODER_TRAITS = {"causal": True, "embedding_norm": False, "sentence_types": 0, "pooling": "last"}

_LAYER = "transformer.h.{}"
_NAMES = {
    "encoder/layers/{}/attention_norm": _LAYER + ".ln_1",
    **attention_names(_LAYER + ".attn", "c_attn#1/3", "c_attn#2/3", "c_attn#3/3", "c_proj"),
    "encoder/layers/{}/output_norm": _LAYER + ".ln_2",
    "encoder/layers/{}/expand": _LAYER + ".mlp.c_fc",
    "encoder/layers/{}/contract": _LAYER + ".mlp.c_proj",
    "lm/decoder": "lm_head",
    "classify/dense": "score",
    "choice/dense": "multiple_choice_head.summary",
}
_KEYS = {
    "layers": "n_layer",
    "hidden": "n_embd",
    "heads": "n_head",
    "max_positions": "n_positions",
    "dropout": "resid_pdrop",
    "attention_dropout": "attn_pdrop",
    "norm_epsilon": "layer_norm_epsilon",
    "init_std": "initializer_range",
    "tie_embeddings": "tie_word_embeddings",
}
_CHOICE_HEAD = {"summary_use_proj": True, "summary_proj_to_labels": True, "summary_activation": None}
_CTRL_EPSILON = 1e-6  # Transformers' blocks have it whatever the config says


def _architectures(stem: str) -> dict[str, tuple[str, ...]]:
    return {stem + "Model": (), stem + "LMHeadModel": ("lm",), stem + "ForSequenceClassification": ("classify",)}


def _write(config: Architecture) -> Settings:
    return {"embd_pdrop": config.dropout}


def _read_gpt(settings: Settings) -> Settings:
    """Read GPT's activation. What its config calls `gelu` is the tanh form."""
    activation = settings.get("afn", "gelu")
    return {"activation": "gelu_tanh" if activation == "gelu" else activation}


# GPT is post-norm, and has no final norm.
GPT = Family(
    model_type="openai-gpt",
    prefix="transformer",
    names={
        "encoder/embeddings/tokens": "transformer.tokens_embed",
        "encoder/embeddings/positions": "transformer.positions_embed",
        **_NAMES,
    },
    keys=_KEYS,
    architectures=_architectures("OpenAIGPT") | {"OpenAIGPTDoubleHeadsModel": ("choice",)},
    defaults={"norm_epsilon": 1e-5},
    traits=DECODER_TRAITS | {"biases": ("attention", "feed_forward", "norm")},
    required=_CHOICE_HEAD,
    read=_read_gpt,
    write=lambda config: {"afn": "relu" if config.activation == "relu" else "gelu", **_write(config)},
    in_out=("query", "key", "value", "output", "expand", "contract"),
)

FAMILY = Family(
    model_type="gpt2",
    prefix="transformer",
    names={
        "encoder/embeddings/tokens": "transformer.wte",
        "encoder/embeddings/positions": "transformer.wpe",
        "encoder/norm": "transformer.ln_f",
        "tag/dense": "classifier",
        "span/dense": "qa_outputs",
        **_NAMES,
    },
    keys=_KEYS | {"feed_forward": "n_inner", "activation": "activation_function"},
    architectures=_architectures("GPT2")
    | dict(GPT2DoubleHeadsModel=("choice",), GPT2ForTokenClassification=("tag",), GPT2ForQuestionAnswering=("span",)),
    defaults={"max_positions": 1024, "activation": "gelu_tanh", "norm_epsilon": 1e-5},
    traits={**GPT.traits, "norm_first": True},
    required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
    | _CHOICE_HEAD,
    write=_write,
    in_out=GPT.in_out,
)

# CTRL has sinusoids, scaled embeddings and ReLU. Its control codes are ordinary text.
CTRL = Family(
    model_type="ctrl",
    prefix="transformer",
    names={
        "encoder/embeddings/tokens": "transformer.w",
        "encoder/layers/{}/attention_norm": _LAYER + ".layernorm1",
        **attention_names(_LAYER + ".multi_head_attention", "Wq", "Wk", "Wv", "dense"),
        "encoder/layers/{}/output_norm": _LAYER + ".layernorm2",
        "encoder/layers/{}/expand": _LAYER + ".ffn.0",
        "encoder/layers/{}/contract": _LAYER + ".ffn.2",
        "encoder/norm": "transformer.layernorm",
        "lm/decoder": "lm_head",
        "lm": "lm_head",
        "classify/dense": "classifier",
    },
    keys={key: hf_key for key, hf_key in _KEYS.items() if key not in ("attention_dropout", "norm_epsilon")}
    | {"feed_forward": "dff"},
    architectures=_architectures("CTRL"),
    defaults=dict(layers=48, hidden=1280, heads=16, feed_forward=8192, max_positions=256, attention_dropout=0),
    traits=DECODER_TRAITS
    | dict(norm_first=True, sinusoids=True, scale_embeddings=True, activation="relu", norm_epsilon=_CTRL_EPSILON),
    required={"layer_norm_epsilon": _CTRL_EPSILON},
    write=_write,
)
