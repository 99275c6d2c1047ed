"""XLNet, which reads `A [SEP] B [SEP] [CLS]`. Its layers are in `jbert.models.xlnet`."""

from jbert.config import Architecture
from jbert.families.family import Family

_LAYER = "transformer.layer.{}"
_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "position": "r", "output": "o"}


def _shapes(config: Architecture) -> dict[str, tuple[int, ...]]:
    by_head = (config.heads, config.hidden // config.heads)
    return {
        **{f"rel_attn.{name}": (config.hidden, *by_head) for name in _PROJECTIONS.values()},
        **dict.fromkeys(("r_w_bias", "r_r_bias", "r_s_bias"), by_head),
        "seg_embed": (2, *by_head),
        "mask_emb": (1, 1, config.hidden),
    }


FAMILY = Family(
    model_type="xlnet",
    prefix="transformer",
    names={
        "encoder/embeddings/tokens": "transformer.word_embedding",
        "encoder/layers/query_start": "transformer.mask_emb",
        **{f"encoder/layers/{{}}/{part}/kernel": f"{_LAYER}.rel_attn.{name}" for part, name in _PROJECTIONS.items()},
        "encoder/layers/{}/content_bias": _LAYER + ".rel_attn.r_w_bias",
        "encoder/layers/{}/position_bias": _LAYER + ".rel_attn.r_r_bias",
        "encoder/layers/{}/segment_bias": _LAYER + ".rel_attn.r_s_bias",
        "encoder/layers/{}/segments": _LAYER + ".rel_attn.seg_embed",
        "encoder/layers/{}/attention_norm": _LAYER + ".rel_attn.layer_norm",
        "encoder/layers/{}/expand": _LAYER + ".ff.layer_1",
        "encoder/layers/{}/contract": _LAYER + ".ff.layer_2",
        "encoder/layers/{}/output_norm": _LAYER + ".ff.layer_norm",
        "encoder/pooler/dense": "sequence_summary.summary",
        "plm/decoder": "lm_loss",
        "plm": "lm_loss",
        "classify/dense": "logits_proj",
        "choice/dense": "logits_proj",
        "tag/dense": "classifier",
        "span/dense": "qa_outputs",
    },
    keys={
        "layers": "n_layer",
        "hidden": "d_model",
        "heads": "n_head",
        "feed_forward": "d_inner",
        "max_positions": "n_positions",  # only jbert reads this, as relative positions set no limit
        "activation": "ff_activation",
        "dropout": "dropout",
        "norm_epsilon": "layer_norm_eps",
        "init_std": "initializer_range",
        "tie_embeddings": "tie_word_embeddings",
    },
    architectures={
        "XLNetModel": (),
        "XLNetLMHeadModel": ("plm",),
        "XLNetForSequenceClassification": ("classify",),
        "XLNetForMultipleChoice": ("choice",),
        "XLNetForQuestionAnsweringSimple": ("span",),
        "XLNetForTokenClassification": ("tag",),
    },
    defaults=dict(layers=24, hidden=1024, heads=16, feed_forward=4096),
    traits={
        "layer_type": "relative",
        "embedding_norm": False,
        "pooling": "last",
        "biases": ("feed_forward", "norm", "head", "vocabulary"),
    },
    required={
        "attn_type": "bi",
        "bi_data": False,
        "clamp_len": -1,
        "summary_type": "last",
        "summary_use_proj": True,
        "summary_activation": "tanh",
    },
    in_out=("query", "key", "value", "position"),
    shapes=_shapes,
)
