"""The second part of ModernBERT-base's training: 250 billion tokens at length 8,192, then 50 billion with decay.

    python -m jbert.train --config=configs/modernbert_long.py --config.data.train=corpus/ --config.init=runs/modernbert

It needs accelerators. A batch has as many tokens as in modernbert.py. The authors keep their optimizer state, and so
need no warm-up. Here the optimizer starts anew, so the learning rate warms up for 500 steps, which is ten times
1 / (1 - beta2).
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("modernbert")
    config.init = "required"
    config.grow.update(max_positions=8_192, rotary_base=160_000)
    config.data.tokenizer = None
    warmup = 500 / 63_600
    config.optimizer.update(learning_rate=3e-4, warmup_fraction=warmup, steady_fraction=250 / 300 - warmup)
    config.optimizer.decay = "one_minus_sqrt"
    config.optimizer.weight_decay = 1e-5 / 3e-4
    config.train.update(steps=63_600, batch_size=576, seq_len=8_192)
    return config
