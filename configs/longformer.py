"""Longformer-base as published (Beltagy et al., 2020), which extends RoBERTa to 4,096 tokens.

    python -m jbert.train --config=configs/longformer.py --config.data.train=corpus/

It needs accelerators. To extend another RoBERTa or a BERT, name it with --config.init.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.init = "FacebookAI/roberta-base"
    config.grow = dict(family="longformer", max_positions=4_096, windows=(512,))
    config.pretrain = dict(nsp=False, short_rate=0.0)
    config.optimizer = dict(learning_rate=3e-5, warmup_fraction=500 / 65_000, decay="cubic", beta2=0.98, clip_norm=None)
    config.train = dict(steps=65_000, batch_size=64, seq_len=4_096)
    return config
