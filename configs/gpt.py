"""GPT as published (Radford et al., 2018), with 117 million parameters.

    python -m jbert.train --config=configs/gpt.py --config.data.train=corpus/

It needs accelerators. The authors trained for 100 epochs on about a billion tokens of books, which is about three
million steps at their batch size. Their vocabulary is lower-cased BPE over words, and this config learns a byte-level
BPE of the same size. To use theirs, pass --config.data.tokenizer=openai-community/openai-gpt.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.model = dict(family="openai-gpt", layers=12, hidden=768, heads=12, max_positions=512)
    config.model.update(causal=True, embedding_norm=False, sentence_types=0, pooling="last", activation="gelu_tanh")
    config.model.update(biases=("attention", "feed_forward", "norm"), norm_epsilon=1e-5)
    config.vocab = dict(kind="bpe", size=40_478, cased=False)
    config.pretrain = dict(task="lm", nsp=False)
    config.optimizer = dict(learning_rate=2.5e-4, warmup_fraction=2_000 / 3_000_000, decay="cosine", epsilon=1e-8)
    config.train = dict(steps=3_000_000, batch_size=64, seq_len=512)
    return config
