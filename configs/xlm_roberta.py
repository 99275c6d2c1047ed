"""XLM-R base (Conneau et al., 2020), which is RoBERTa's model and objective for many languages.

    python -m jbert.train --config=configs/xlm_roberta.py --config.data.train=en/,sw/ --config.data.weights=1,1

It needs accelerators. The paper weights each language by its size to the power of 0.3. It gives the steps and the batch
only for the large model. It gives no optimizer settings, so this config uses RoBERTa's.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("roberta")
    config.model.family = "xlm-roberta"
    config.data.tokenizer = "FacebookAI/xlm-roberta-base"
    config.vocab.update(kind="sentencepiece", size=250_002)
    config.optimizer.warmup_fraction = 0.016  # 24,000 steps
    config.train.steps = 1_500_000
    return config
