"""BERT pre-training in JAX and Flax. Only the names listed here are public; the modules below are not."""

from jbert.config.loading import load_config
from jbert.errors import UserError

__all__ = ["UserError", "load_config"]
