"""`BertEncoder` under the name that the tokenizer's tests use."""

from jbert.models.bert import BertEncoder

Encoder = BertEncoder
