"""The first part of ModernBERT-base's training (Warner et al., 2024): 1.7 trillion tokens at length 1,024.

    python -m jbert.train --config=configs/modernbert.py --config.data.train=corpus/

It needs accelerators. The learning rate does not decay here, so finish the model with modernbert_long.py. The authors
also start with smaller batches, and apply 10% dropout to the attention's output. This config does neither.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.model = dict(family="modernbert", layers=22, hidden=768, heads=12, feed_forward=1_152, max_positions=1_024)
    config.model.update(rotary_base=10_000, windows=(0, 128, 128), sentence_types=0, norm_first=True, gated=True)
    config.model.update(biases=("vocabulary",), head_block=True, pooler_activation="gelu", pooling="mean")
    config.model.update(norm_epsilon=1e-5, dropout=0.0, attention_dropout=0.0)
    config.data = dict(tokenizer="answerdotai/ModernBERT-base")
    config.vocab = dict(kind="bpe", size=50_368, cased=True)  # learnt if data.tokenizer is None
    config.pretrain = dict(mask_rate=0.3, nsp=False, short_rate=0.0)
    config.optimizer = dict(name="stable_adamw", learning_rate=8e-4, warmup_fraction=0.00175, steady_fraction=0.99825)
    # The authors' decay of 1e-5 a step is not multiplied by the rate, and ours is.
    config.optimizer.update(beta2=0.98, weight_decay=1e-5 / 8e-4, clip_norm=None)
    config.train = dict(steps=364_300, batch_size=4_608, seq_len=1_024)
    return config
