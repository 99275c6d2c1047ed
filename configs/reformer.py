"""Reformer on bytes (Kitaev et al., 2020), following its authors' Trax config for enwik8.

    python -m jbert.train --config=configs/reformer.py --config.data.train=corpus/

It needs accelerators, as a row has 65,536 bytes. The authors give each device one row, and this config has eight rows
in a batch. Their 512 buckets are factorised here as 16 x 32. The feed-forward chunk size is not the authors', and does
not change the result.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.model = dict(family="reformer", layers=12, hidden=768, heads=8, head_size=64, feed_forward=2048)
    config.model.update(causal=True, embedding_norm=False, sentence_types=0, pooling="last", norm_first=True)
    config.model.update(layer_type="reversible", attention_kinds=("local", "local", "lsh", "local"))
    config.model.update(local_chunk=128, lsh_chunk=256, buckets=(16, 32), hashes=2, feed_forward_chunk=4096)
    config.model.update(max_positions=65_536, axial_shape=(128, 512), axial_sizes=(256, 512))
    config.model.update(biases=("feed_forward", "norm", "vocabulary"), tie_embeddings=False, activation="relu")
    config.model.update(dropout=0.2, attention_dropout=0.2)
    config.vocab = dict(kind="bpe", size=261, cased=True)  # the bytes and five special tokens
    config.pretrain = dict(task="lm", nsp=False)
    config.optimizer = dict(learning_rate=7e-4, warmup_fraction=0.02, decay="inverse_sqrt")
    config.optimizer.update(beta2=0.98, epsilon=1e-9, weight_decay=0.0, clip_norm=None)
    config.train = dict(steps=100_000, batch_size=8, seq_len=65_536, eval_batches=1)
    return config
