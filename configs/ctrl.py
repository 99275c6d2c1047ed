"""CTRL as published (Keskar et al., 2019), with 1.6 billion parameters and a control code for each corpus.

    python -m jbert.train --config=configs/ctrl.py --config.data.train=wikipedia/,books/ --config.data.codes=Wiki,Books

It needs many accelerators. The authors' vocabulary is BPE over words, and this config learns a byte-level BPE of the
same size. To use theirs, pass --config.data.tokenizer=Salesforce/ctrl.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.model = dict(family="ctrl", layers=48, hidden=1280, heads=16, feed_forward=8192, max_positions=256)
    config.model.update(causal=True, embedding_norm=False, sentence_types=0, pooling="last", norm_first=True)
    config.model.update(sinusoids=True, scale_embeddings=True, activation="relu", norm_epsilon=1e-6)
    config.model.attention_dropout = 0.0
    config.data = dict(control_codes=True)
    config.vocab = dict(kind="bpe", size=246_534, cased=True)
    config.pretrain = dict(task="lm", nsp=False)
    config.optimizer = dict(name="adagrad", learning_rate=0.05, epsilon=0.0, weight_decay=0.0, clip_norm=0.25)
    config.optimizer.update(warmup_fraction=0.03125, steady_fraction=0.96875)  # 25,000 steps, and then no decay
    config.train = dict(steps=800_000, batch_size=1024, seq_len=256)
    return config
