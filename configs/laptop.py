"""fast.py at the size that two cores train in an hour: four layers of 192. docs/recipe.md has its scores.

python -m jbert.train --config=configs/laptop.py --config.data.train=CORPUS
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("fast")
    config.model.update(layers=4, hidden=192)
    config.train.update(steps=7_500, log_every=100, eval_every=1_000, eval_batches=16, save_every=500)
    return config
