"""The big Transformer as published for English to German (Vaswani et al., 2017).

    python -m jbert.train --config=configs/transformer_big.py --config.data.train=wmt/train \\
        --config.data.eval=wmt/dev --config.data.directions=en-de

It needs accelerators, and differs from the authors' set-up in the same ways as transformer.py. For English to French,
they set the dropout to 0.1.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("transformer")
    config.model.update(hidden=1024, heads=16, dropout=0.3, init_std=1024**-0.5)
    config.optimizer.update(learning_rate=(1024 * 4_000) ** -0.5, warmup_fraction=4_000 / 300_000)
    config.train.update(steps=300_000, save_every=600, eval_every=6_000, average_checkpoints=20)
    return config
