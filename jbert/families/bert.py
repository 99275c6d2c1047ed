"""BERT, and the names that its descendants share with it."""

from jbert.families.family import Family, attention_names

KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "feed_forward": "intermediate_size",
    "max_positions": "max_position_embeddings",
    "sentence_types": "type_vocab_size",
    "activation": "hidden_act",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "norm_epsilon": "layer_norm_eps",
    "init_std": "initializer_range",
    "tie_embeddings": "tie_word_embeddings",
}
KEYS_WITHOUT_TYPES = {key: hf_key for key, hf_key in KEYS.items() if key != "sentence_types"}
REQUIRED = {"position_embedding_type": "absolute", "is_decoder": False}
TASK_NAMES = {
    "classify/dense": "classifier",
    "choice/dense": "classifier",
    "tag/dense": "classifier",
    "span/dense": "qa_outputs",
}


def embedding_names(prefix: str) -> dict[str, str]:
    return {
        "encoder/embeddings/tokens": prefix + ".embeddings.word_embeddings",
        "encoder/embeddings/types": prefix + ".embeddings.token_type_embeddings",
        "encoder/embeddings/positions": prefix + ".embeddings.position_embeddings",
        "encoder/embeddings/norm": prefix + ".embeddings.LayerNorm",
    }


def encoder_names(prefix: str) -> dict[str, str]:
    layer = prefix + ".encoder.layer.{}"
    return embedding_names(prefix) | {
        **attention_names(layer + ".attention", "self.query", "self.key", "self.value", "output.dense"),
        "encoder/layers/{}/attention_norm": layer + ".attention.output.LayerNorm",
        "encoder/layers/{}/expand": layer + ".intermediate.dense",
        "encoder/layers/{}/contract": layer + ".output.dense",
        "encoder/layers/{}/output_norm": layer + ".output.LayerNorm",
        "encoder/pooler/dense": prefix + ".pooler.dense",
    }


def architectures(stem: str) -> dict[str, tuple[str, ...]]:
    """Return the classes that each of BERT's descendants has, with their heads."""
    return {
        stem + "Model": (),
        stem + "ForMaskedLM": ("mlm",),
        stem + "ForSequenceClassification": ("classify",),
        stem + "ForMultipleChoice": ("choice",),
        stem + "ForQuestionAnswering": ("span",),
        stem + "ForTokenClassification": ("tag",),
    }


FAMILY = Family(
    model_type="bert",
    prefix="bert",
    names={
        **encoder_names("bert"),
        "mlm/dense": "cls.predictions.transform.dense",
        "mlm/norm": "cls.predictions.transform.LayerNorm",
        "mlm/decoder": "cls.predictions.decoder",
        "mlm": "cls.predictions",
        "nsp/dense": "cls.seq_relationship",
        **TASK_NAMES,
    },
    keys=KEYS,
    architectures={
        **architectures("Bert"),
        "BertForPreTraining": ("mlm", "nsp"),
        "BertForNextSentencePrediction": ("nsp",),
    },
    defaults={"feed_forward": 3072},
    required=REQUIRED,
    student="distilbert",
)
