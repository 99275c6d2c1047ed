"""BERT-base as published (Devlin et al., 2019), with 109,482,240 parameters in the encoder and pooler.

    python -m jbert.train --config=configs/base.py --config.data.train=corpus/ --workdir=runs/base

It needs accelerators. On English Wikipedia and books, the recipe ends near a held-out MLM loss of 1.4.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.model = dict(layers=12, hidden=768, heads=12, max_positions=512, dropout=0.1, attention_dropout=0.1)
    config.data = dict(tokenizer="google-bert/bert-base-uncased")
    config.pretrain = dict(mask_rate=0.15, whole_word=False, nsp=True, short_rate=0.1)
    config.optimizer = dict(
        name="adamw_uncorrected",
        learning_rate=1e-4,
        warmup_fraction=0.01,  # 10,000 steps
        beta1=0.9,
        beta2=0.999,
        epsilon=1e-6,
        weight_decay=0.01,
        clip_norm=1.0,
    )
    config.train = dict(steps=1_000_000, batch_size=256, seq_len=128, long_seq_len=512, long_fraction=0.1)
    return config
