"""A cross-encoder reads a query and a document together, and scores how well they match."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import optax

from jbert.config import Config
from jbert.tasks.base.tuning import SEARCH_KEYS
from jbert.tasks.classify import Classify


class Rerank(Classify):
    """A regression head under a logistic loss, so the model outputs a logit."""

    other_keys = (*SEARCH_KEYS, "finetune.negatives", "finetune.miner")
    joins_others = False

    @classmethod
    def used_keys(cls, config: Config) -> set[str]:
        return super().used_keys(config) - {"finetune.class_weights"}

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits, targets)[:, 0]

    def describe(self) -> str:
        return "rerank: the log odds that a document matches a query"

    def loaded_settings(self, config: Config, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Load the trained model as a regression model on pairs of texts."""
        return {"finetune": dataclasses.replace(config.finetune, task=Classify.name)}

    def usage(self, model: str, config: Config, inputs: Mapping[str, Any]) -> dict[str, str]:
        files = "--corpus=FILE --queries=FILE --output=hits.jsonl"
        return {"Use it": f"search --model=EMBEDDING_MODEL --rerank={model} {files}"}
