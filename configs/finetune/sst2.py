"""SST-2: whether a film review's sentence is positive.

    python -m jbert.train --config=configs/finetune/sst2.py --config.init=MODEL --config.data.train=glue/SST-2

BERT-base's published score on the test set is 93.5% accuracy.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("finetune/classify")
    config.finetune.update(labels=["negative", "positive"], metric="accuracy")
    config.data.keep_overlap = True  # the published sets stay as they are
    return config
