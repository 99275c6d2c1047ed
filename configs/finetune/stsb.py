"""STS-B: how alike two sentences are in meaning, from 0 to 5.

    python -m jbert.train --config=configs/finetune/stsb.py --config.init=MODEL --config.data.train=glue/STS-B

BERT-base's published score on the test set is a Spearman correlation of 0.858.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("finetune/classify")
    config.finetune.update(output="number", labels=["similarity"], metric="spearman")
    config.data.keep_overlap = True  # the published sets stay as they are
    return config
