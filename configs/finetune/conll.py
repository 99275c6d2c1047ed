"""CoNLL-2003 named entities, with each sentence read among its neighbours. Start from a cased model.

python -m jbert.train --config=configs/finetune/conll.py --config.init=MODEL --config.data.train=conll2003/
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("finetune/tag")
    config.finetune.context = True
    config.train.batch_size = 8  # a sequence holds about five sentences
    config.data.keep_overlap = True  # the published sets stay as they are
    return config
