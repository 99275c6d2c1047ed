"""Several tasks on one encoder, each with its own head, data and weight.

    python -m jbert.train --config=configs/finetune/multitask.py --config.init=MODEL \\
        --config.tasks.ner.task=tag --config.tasks.ner.data.train=FILE \\
        --config.tasks.text.task=mlm --config.tasks.text.data.train=CORPUS --config.tasks.text.weight=0.1

Each step takes a batch of every task. `RUN@ner` then names that task's model.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("finetune/classify")
    config.finetune.task = "multitask"
    return config
