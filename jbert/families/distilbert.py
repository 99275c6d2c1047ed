"""DistilBERT: BERT without sentence types, and with a ReLU in the layer that pools."""

from jbert.families import bert
from jbert.families.family import Family, attention_names

FAMILY = Family(
    model_type="distilbert",
    prefix="distilbert",
    names={
        **bert.embedding_names("distilbert"),
        **attention_names("distilbert.transformer.layer.{}.attention", "q_lin", "k_lin", "v_lin", "out_lin"),
        "encoder/layers/{}/attention_norm": "distilbert.transformer.layer.{}.sa_layer_norm",
        "encoder/layers/{}/expand": "distilbert.transformer.layer.{}.ffn.lin1",
        "encoder/layers/{}/contract": "distilbert.transformer.layer.{}.ffn.lin2",
        "encoder/layers/{}/output_norm": "distilbert.transformer.layer.{}.output_layer_norm",
        "encoder/pooler/dense": "pre_classifier",
        "mlm/dense": "vocab_transform",
        "mlm/norm": "vocab_layer_norm",
        "mlm/decoder": "vocab_projector",
        "mlm": "vocab_projector",
        **bert.TASK_NAMES,
    },
    keys={
        "layers": "n_layers",
        "hidden": "dim",
        "heads": "n_heads",
        "feed_forward": "hidden_dim",
        "max_positions": "max_position_embeddings",
        "activation": "activation",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "init_std": "initializer_range",
        "tie_embeddings": "tie_word_embeddings",
    },
    defaults={"layers": 6, "feed_forward": 3072},
    traits={"sentence_types": 0, "pooler_activation": "relu", "norm_epsilon": 1e-12},
    architectures=bert.architectures("DistilBert"),
)
