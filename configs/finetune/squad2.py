"""SQuAD 2.0, in which some questions have no answer.

python -m jbert.train --config=configs/finetune/squad2.py --config.init=MODEL --config.data.train=squad2/
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("finetune/span")
    config.finetune.no_answer = True
    config.train.batch_size = 48
    config.data.keep_overlap = True  # the published sets stay as they are
    return config
