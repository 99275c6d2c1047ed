"""The recommended recipe at its smallest size: two layers of 128, for a laptop.

    python -m jbert.train --config=configs/fast_tiny.py

By default it trains on Python's own documentation. To train on your text, pass --config.data.train=corpus/.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("fast")
    config.model.update(layers=2, hidden=128)
    config.data.train = "builtin:python-docs"
    config.train.update(steps=800, log_every=40, eval_every=200, eval_batches=32, save_every=200)
    return config
