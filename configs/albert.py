"""ALBERT-base as published (Lan et al., 2020), without dropout, as in its second version.

    python -m jbert.train --config=configs/albert.py --config.data.train=corpus/

It needs accelerators. By default the authors' script predicts at most 20 tokens of a sequence, and this config has no
such limit.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.model = dict(family="albert", layers=12, hidden=768, heads=12, embedding_size=128, layer_groups=1)
    config.model.update(activation="gelu_tanh", dropout=0.0, attention_dropout=0.0)
    config.data = dict(tokenizer="albert/albert-base-v2")
    config.vocab = dict(kind="sentencepiece", size=30_000)  # learnt if data.tokenizer is None
    config.pretrain = dict(nsp=False, sop=True, whole_word=True, max_ngram=3)
    config.optimizer = dict(name="lamb_uncorrected", learning_rate=0.00176, warmup_fraction=0.025)
    config.train = dict(steps=125_000, batch_size=4_096, seq_len=512)
    return config
