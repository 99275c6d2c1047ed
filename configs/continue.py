"""Continue the pre-training of an existing model on your own text.

    python -m jbert.train --config=configs/continue.py --config.init=runs/mine --config.data.train=corpus/

The run takes the architecture, the tokenizer and the mask rate of the model in `init`. To add a domain's words, extend
that tokenizer with `jbert vocab --extend`, and pass the result as data.tokenizer.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.init = "required"
    # Many models have no NSP head, and a few long documents make poor pairs.
    config.pretrain = dict(nsp=False, mask_rate="by_model")
    # Half of the rate of a run from scratch, and bias correction, so that the first steps undo little.
    config.optimizer = dict(name="adamw", learning_rate=5e-5, warmup_fraction=0.06)
    config.train = dict(steps=10_000, batch_size=32, seq_len=128, log_every=50, eval_every=500, save_every=500)
    return config
