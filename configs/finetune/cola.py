"""CoLA: whether a sentence is acceptable English.

    python -m jbert.train --config=configs/finetune/cola.py --config.init=MODEL --config.data.train=glue/CoLA

BERT-base's published score on the test set is a Matthews correlation of 0.521.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("finetune/classify")
    config.finetune.update(labels=["unacceptable", "acceptable"], metric="matthews")
    config.data.keep_overlap = True  # the published sets stay as they are
    return config
