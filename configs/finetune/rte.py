"""RTE: whether a text entails a hypothesis.

    python -m jbert.train --config=configs/finetune/rte.py --config.init=MODEL --config.data.train=glue/RTE

BERT-base's published score on the test set is 66.4% accuracy.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("finetune/classify")
    config.finetune.update(labels=["entailment", "not_entailment"], metric="accuracy")
    config.data.keep_overlap = True  # the published sets stay as they are
    return config
