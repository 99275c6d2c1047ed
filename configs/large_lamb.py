"""BERT-large with LAMB and very large batches: 7,038 steps at length 128, then 1,563 steps at length 512.

    python -m jbert.train --config=configs/large_lamb.py --config.data.train=corpus/ --workdir=runs/large_lamb

It needs accelerators. The schedule is that of NVIDIA's PyTorch BERT: each stage has its own warm-up, and its learning
rate decays as sqrt(1 - progress).
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("large")
    config.optimizer.update(
        name="lamb", learning_rate=6e-3, warmup_fraction=0.2843, long_learning_rate=4e-3, long_warmup_fraction=0.128
    )
    config.optimizer.decay = "sqrt"
    config.train.update(steps=8_601, long_fraction=1_563 / 8_601, batch_size=65_536, long_batch_size=32_768)
    config.train.update(log_every=1, eval_every=100, save_every=100)
    return config
