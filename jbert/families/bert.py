"""BERT."""

from typing import Any

from jbert.config import ModelConfig
from jbert.model.embeddings import SENTENCE_TYPES
from jbert.tokenizer import Tokenizer
from jbert.types import Params

# Our modules and theirs. "{}" stands for a layer's number.
NAMES = {
    "encoder/embeddings/tokens": "bert.embeddings.word_embeddings",
    "encoder/embeddings/types": "bert.embeddings.token_type_embeddings",
    "encoder/embeddings/positions": "bert.embeddings.position_embeddings",
    "encoder/embeddings/norm": "bert.embeddings.LayerNorm",
    "encoder/layers/{}/attention/query": "bert.encoder.layer.{}.attention.self.query",
    "encoder/layers/{}/attention/key": "bert.encoder.layer.{}.attention.self.key",
    "encoder/layers/{}/attention/value": "bert.encoder.layer.{}.attention.self.value",
    "encoder/layers/{}/attention/output": "bert.encoder.layer.{}.attention.output.dense",
    "encoder/layers/{}/attention_norm": "bert.encoder.layer.{}.attention.output.LayerNorm",
    "encoder/layers/{}/expand": "bert.encoder.layer.{}.intermediate.dense",
    "encoder/layers/{}/contract": "bert.encoder.layer.{}.output.dense",
    "encoder/layers/{}/output_norm": "bert.encoder.layer.{}.output.LayerNorm",
    "encoder/pooler/dense": "bert.pooler.dense",
    "mlm/dense": "cls.predictions.transform.dense",
    "mlm/norm": "cls.predictions.transform.LayerNorm",
    "mlm": "cls.predictions",
    "nsp/dense": "cls.seq_relationship",
}


def transformers_config(config: ModelConfig, tokenizer: Tokenizer, params: Params) -> dict[str, Any]:
    return {
        "model_type": "bert",
        "architectures": ["BertForPreTraining" if "nsp" in params else "BertForMaskedLM"],
        "vocab_size": tokenizer.size,
        "pad_token_id": tokenizer.pad_id,
        "type_vocab_size": SENTENCE_TYPES,
        "max_position_embeddings": config.max_positions,
        "num_hidden_layers": config.layers,
        "hidden_size": config.hidden,
        "num_attention_heads": config.heads,
        "intermediate_size": config.inner_size,
        "hidden_act": "gelu",
        "hidden_dropout_prob": config.dropout,
        "attention_probs_dropout_prob": config.attention_dropout,
        "layer_norm_eps": config.norm_epsilon,
        "initializer_range": config.init_std,
        "tie_word_embeddings": True,
        "dtype": "float32",
    }
