"""BERT with two layers of 128, for a laptop, with a vocabulary that is learnt from the corpus.

    python -m jbert.train --config=configs/tiny.py

By default it trains on Python's own documentation. To train on your text, pass --config.data.train=corpus/. The run
ends before the loss leaves its first plateau; fast_tiny.py learns far more in the same time.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("base")
    config.model.update(layers=2, hidden=128, heads=2)
    config.data.update(train="builtin:python-docs", tokenizer=None)
    config.vocab.size = 2_000
    config.optimizer.update(name="adamw", learning_rate=1e-3, warmup_fraction=0.1)
    config.train.update(steps=160, batch_size=32, seq_len=128, long_fraction=0.0)
    config.train.update(log_every=20, eval_every=100, eval_batches=16, save_every=100)
    return config
