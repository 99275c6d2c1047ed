"""fast.py at its smallest, two layers of 128, for a laptop.

    python -m jbert.train --config=configs/fast_tiny.py

As it stands, it trains on Python's own documentation. Pass --config.data.train=CORPUS for your text.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("fast")
    config.model.update(layers=2, hidden=128)
    config.data.train = "builtin:python-docs"
    config.train.update(steps=800, log_every=40, eval_every=200, eval_batches=32, save_every=200)
    return config
