"""SQuAD 1.1: the span of a paragraph that answers a question. TriviaQA in SQuAD's form reads the same way.

python -m jbert.train --config=configs/finetune/squad.py --config.init=MODEL --config.data.train=squad/
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("finetune/span")
    config.finetune.no_answer = False
    config.data.keep_overlap = True  # the published sets stay as they are
    return config
