"""T5-base as published (Raffel et al., 2020), with 220 million parameters, pre-trained by span corruption.

    python -m jbert.train --config=configs/t5.py --config.data.train=corpus/

It needs accelerators. The model, objective, batch and length are those of the paper's baseline. This config uses AdamW
instead of Adafactor, so the learning rate is not the paper's. mini/t5.py shows the keys for the gated T5 1.1.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.model = dict(family="t5", layers=12, decoder_layers=12, hidden=768, heads=12, activation="relu")
    config.model.update(norm_first=True, rms_norm=True, norm_epsilon=1e-6, embedding_norm=False, sentence_types=0)
    config.model.update(relative_buckets=32, scale_scores=False, scale_output=True, biases=())
    config.vocab = dict(kind="sentencepiece", size=32_000, cased=True)
    config.pretrain = dict(task="span_corruption", nsp=False, mask_rate=0.15, mean_span=3.0)
    config.optimizer = dict(learning_rate=1e-3, warmup_fraction=10_000 / 2**19, decay="inverse_sqrt", weight_decay=0.0)
    config.train = dict(steps=2**19, batch_size=128, seq_len=512)
    return config
