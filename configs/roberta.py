"""RoBERTa-base as published (Liu et al., 2019, table 9).

    python -m jbert.train --config=configs/roberta.py --config.data.train=corpus/

It needs accelerators.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.model = dict(family="roberta", layers=12, hidden=768, heads=12, sentence_types=1, norm_epsilon=1e-5)
    config.data = dict(tokenizer="FacebookAI/roberta-base")
    config.vocab = dict(kind="bpe", size=50_265, cased=True)  # learnt if data.tokenizer is None
    config.pretrain = dict(nsp=False, short_rate=0.0)
    config.optimizer = dict(name="adamw", learning_rate=6e-4, warmup_fraction=0.048, beta2=0.98, clip_norm=None)
    config.train = dict(steps=500_000, batch_size=8_192, seq_len=512)
    return config
