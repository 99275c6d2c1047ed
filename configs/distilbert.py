"""DistilBERT (Sanh et al., 2019), with the settings of its authors' script.

    python -m jbert.train --config=configs/distilbert.py --config.data.train=corpus/

It needs accelerators. The teacher is BERT-base, and pretrain.teacher can name any other model with an MLM head. The
student has the teacher's width and tokenizer, and half of its layers. The authors train for three epochs in batches of
up to 4,000 examples, and the steps below correspond to that on 4 billion tokens. They also mask rare pieces more often,
which this config does not.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.pretrain = dict(task="distill", teacher="google-bert/bert-base-uncased", nsp=False, short_rate=0.0)
    config.pretrain.update(
        temperature=2.0, soft_targets="everywhere", soft_weight=5.0, mlm_weight=2.0, cosine_weight=1.0
    )
    config.optimizer = dict(learning_rate=5e-4, warmup_fraction=0.05, beta2=0.98, weight_decay=0.0, clip_norm=5.0)
    config.train = dict(steps=23_000, batch_size=1_024, seq_len=512, eval_every=1_000, save_every=1_000)
    return config
