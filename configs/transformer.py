"""The base Transformer as published (Vaswani et al., 2017), for translation.

    python -m jbert.train --config=configs/transformer.py --config.data.train=wmt/train --config.data.eval=wmt/dev \\
        --config.data.directions=en-de

It needs accelerators. A batch has 24,576 positions for the sources and as many for the targets, where the authors had
about 25,000 tokens of each. They saved a checkpoint every ten minutes, which is 1,500 steps. Unlike theirs, the
vocabulary is byte-level BPE, and the length penalty is that of Transformers and not of GNMT.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.model = dict(family="marian", layers=6, decoder_layers=6, hidden=512, heads=8, activation="relu")
    config.model.update(sinusoids=True, scale_embeddings=True, embedding_norm=False, sentence_types=0)
    config.model.update(biases=("attention", "feed_forward", "norm", "vocabulary"), decoder_start="frozen_pad")
    config.model.update(attention_dropout=0.0, norm_epsilon=1e-5, init_std=512**-0.5)
    config.vocab = dict(kind="bpe", size=37_000, cased=True)
    config.pretrain = dict(task="seq2seq", nsp=False)
    config.seq2seq = dict(label_smoothing=0.1, beams=4, length_penalty=0.6)
    config.optimizer = dict(learning_rate=(512 * 4_000) ** -0.5, warmup_fraction=4_000 / 100_000, decay="inverse_sqrt")
    config.optimizer.update(beta2=0.98, epsilon=1e-9, weight_decay=0.0, clip_norm=None)
    config.train = dict(steps=100_000, batch_size=96, seq_len=256, save_every=1_500, eval_every=4_500)
    config.train.average_checkpoints = 5
    return config
