"""XLNet-base, with the settings that its authors give for XLNet-large (Yang et al., 2019).

    python -m jbert.train --config=configs/xlnet.py --config.data.train=corpus/

It needs accelerators. The authors carry the memory over from the previous step, and reverse half of their rows. Here
each step computes its own memory, and no row is reversed. This config learns a vocabulary of the same kind and size as
theirs. To use theirs, pass --config.data.tokenizer=xlnet/xlnet-base-cased.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.model = dict(family="xlnet", layers=12, hidden=768, heads=12, layer_type="relative", pooling="last")
    config.model.update(embedding_norm=False, biases=("feed_forward", "norm", "head", "vocabulary"))
    config.vocab = dict(kind="sentencepiece", size=32_000, cased=True)
    config.pretrain = dict(
        task="plm", nsp=False, mask_rate=1 / 6, whole_word=True, max_ngram=5, short_rate=0.0, memory=384
    )
    config.optimizer = dict(learning_rate=4e-4, warmup_fraction=0.08)
    config.train = dict(steps=500_000, batch_size=8_192, seq_len=512)
    return config
