"""QNLI: whether a sentence answers a question.

    python -m jbert.train --config=configs/finetune/qnli.py --config.init=MODEL --config.data.train=glue/QNLI

BERT-base's published score on the test set is 90.5% accuracy.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("finetune/classify")
    config.finetune.update(labels=["entailment", "not_entailment"], metric="accuracy")
    config.data.keep_overlap = True  # the published sets stay as they are
    return config
