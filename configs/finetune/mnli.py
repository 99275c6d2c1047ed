"""MNLI: whether a premise entails a hypothesis. Both dev sets are scored, and the matched one picks the checkpoint.

    python -m jbert.train --config=configs/finetune/mnli.py --config.init=MODEL --config.data.train=glue/MNLI

BERT-base's published score on the test set is 84.6% accuracy matched and 83.4% mismatched.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("finetune/classify")
    config.finetune.update(labels=["entailment", "neutral", "contradiction"], metric="accuracy")
    config.data.keep_overlap = True  # the published sets stay as they are
    return config
