"""The recommended recipe for a new encoder, at ModernBERT-base's size. docs/recipe.md has its rules and evidence.

    python -m jbert.train --config=configs/fast.py --config.data.train=corpus/

It needs accelerators, and trains on 26 billion tokens. Set model.hidden, model.layers and train.steps to suit your
budget, as `jbert plan --hours` suggests; the other settings follow from the size. So far, the recipe has been trained
only at a sixtieth of this size or less.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.model = jbert.load_config("modernbert").model
    config.model.update(layers=22, hidden=768, max_positions=512, windows=(0, 16, 16, 16))
    config.model.update(heads="by_size", feed_forward="by_size", init_std="by_size")
    config.vocab = dict(size="by_size", cased=True)
    config.pretrain = dict(mask_rate=0.25, nsp=False, repeat_weight=0.5)
    config.optimizer = dict(name="muon", learning_rate="by_size", beta2=0.98, weight_decay=0.1)
    config.optimizer.update(warmup_fraction=0.05, steady_fraction=0.5, spike_factor=4)
    config.train = dict(steps=100_000, batch_size="by_size", seq_len="by_size")
    config.train.update(long_fraction=0.25, long_seq_len="by_size", long_batch_size="by_size")
    return config
