"""MRPC: whether two sentences say the same.

    python -m jbert.train --config=configs/finetune/mrpc.py --config.init=MODEL --config.data.train=glue/MRPC

BERT-base's published score on the test set is an F1 of 0.889.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("finetune/classify")
    config.finetune.update(labels=["not_equivalent", "equivalent"], metric="accuracy")
    config.data.keep_overlap = True  # the published sets stay as they are
    return config
