"""The recommended recipe at a size that two cores train within an hour: four layers of 128.

    python -m jbert.train --config=configs/laptop.py --config.data.train=corpus/

docs/performance.md has its scores.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("fast")
    config.model.update(layers=4, hidden=128)
    config.vocab.size = 8_192
    config.train.update(steps=7_500, batch_size=128, long_fraction=0.5)
    config.train.update(log_every=100, eval_every=1_000, eval_batches=8, save_every=500)
    return config
