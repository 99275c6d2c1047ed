"""Universal part-of-speech tags, from a treebank's CoNLL-U files.

python -m jbert.train --config=configs/finetune/pos.py --config.init=MODEL --config.data.train=treebank/
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("finetune/tag")
    config.finetune.metric = "accuracy"
    config.data.keep_overlap = True  # the published sets stay as they are
    return config
