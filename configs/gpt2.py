"""The smallest GPT-2 as published (Radford et al., 2019), with 124,439,808 parameters.

    python -m jbert.train --config=configs/gpt2.py --config.data.train=corpus/

It needs accelerators. The paper gives the model, the vocabulary and batches of 512 x 1,024, but not the optimizer or
the length of the run. The learning rate, Adam's betas, the weight decay and the 300 billion training tokens are those
that Brown et al. (2020) give for this size. Their cosine decay ends at a tenth of the peak, and this one ends at 0.
"""

from ml_collections import ConfigDict

import jbert


def get_config() -> ConfigDict:
    config = jbert.load_config("gpt")
    config.model.update(family="gpt2", norm_first=True, max_positions=1024)
    config.data.tokenizer = "openai-community/gpt2"
    config.vocab.update(size=50_257, cased=True)  # learnt if data.tokenizer is None
    config.optimizer.update(learning_rate=6e-4, warmup_fraction=0.00125, beta2=0.95, weight_decay=0.1)
    config.train.update(steps=572_000, batch_size=512, seq_len=1024)
    return config
