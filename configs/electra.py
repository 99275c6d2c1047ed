"""ELECTRA-base as published (Clark et al., 2020).

    python -m jbert.train --config=configs/electra.py --config.data.train=corpus/

It needs accelerators. Nine examples in ten are split into two segments near their middle, as in the authors'
build_pretraining_dataset.py. `jbert export` writes the discriminator, or the generator if you pass --part=generator.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.model = dict(family="electra", layers=12, hidden=768, heads=12, pooler_activation="gelu")
    config.data = dict(tokenizer="google-bert/bert-base-uncased")
    config.pretrain = dict(task="electra", generator_size=1 / 3, rtd_weight=50.0, nsp=False, short_rate=0.05)
    config.pretrain.update(random_share=0.0, kept_share=0.15, split_rate=0.9)
    config.optimizer = dict(name="adamw_uncorrected", learning_rate=2e-4, warmup_fraction=10_000 / 766_000)
    config.train = dict(steps=766_000, batch_size=256, seq_len=512)
    return config
