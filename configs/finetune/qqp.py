"""QQP: whether two questions ask the same.

    python -m jbert.train --config=configs/finetune/qqp.py --config.init=MODEL --config.data.train=glue/QQP

BERT-base's published score on the test set is an F1 of 0.712.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("finetune/classify")
    config.finetune.update(labels=["not_duplicate", "duplicate"], metric="f1")
    config.data.keep_overlap = True  # the published sets stay as they are
    return config
