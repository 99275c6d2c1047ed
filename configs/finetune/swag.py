"""SWAG: which of four endings follows a sentence.

python -m jbert.train --config=configs/finetune/swag.py --config.init=MODEL --config.data.train=swag/
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("finetune/choice")
    config.finetune.metric = "accuracy"
    config.data.keep_overlap = True  # the published sets stay as they are
    return config
