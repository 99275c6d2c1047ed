"""BERT-large as published (Devlin et al., 2019), with 335,141,888 parameters in the encoder and pooler.

    python -m jbert.train --config=configs/large.py --config.data.train=corpus/ --workdir=runs/large

It needs accelerators. The recipe is the same as in base.py.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("base")
    config.model.update(layers=24, hidden=1024, heads=16)
    return config
