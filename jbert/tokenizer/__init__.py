"""Text to ids: loading a vocabulary, and learning one."""

from jbert.tokenizer.loading import load_tokenizer
from jbert.tokenizer.tokenizer import Tokenizer

__all__ = ["Tokenizer", "load_tokenizer"]
