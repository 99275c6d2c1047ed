"""What the fast recipe was chosen from: changes to it, at the size of `laptop` and at equal compute."""

import argparse
import statistics
from pathlib import Path
from typing import Any

from benchmarks.common import report
from benchmarks.trials import Trial, Trials

TERAFLOPS = 15
SIZE = {"model.hidden": 128, "model.layers": 4, "vocab.size": 8_192, "train.long_fraction": 0.5}

_MORE_MASKS = {"pretrain.mask_rate": 0.3}
_NARROW = _MORE_MASKS | {"model.windows": (0, 4, 4, 4)}
_ALTERNATING = _MORE_MASKS | {"model.windows": (0, 4)}
_MLM_ALONE = _ALTERNATING | {"pretrain.repeat_weight": 0}
_PAIRS = _MLM_ALONE | {"train.seq_len": 64, "train.batch_size": 32}  # few rows of 32 tokens hold two sentences
_DEBERTA = {"pretrain.task": "electra", "pretrain.generator_size": 1, "pretrain.generator_depth": 0.5}
_DEBERTA |= {"pretrain.disentangled_embeddings": True, "pretrain.mask_rate": 0.15}
_DEBERTA |= {"pretrain.random_share": 0, "pretrain.kept_share": 0}
_FALLING = {"stages.fewer.start": 0.5, "stages.fewer.pretrain.mask_rate": 0.15}
_CAUSAL = {"pretrain.task": "lm", "stages.masked.start": 0.25, "stages.masked.pretrain.task": "mlm"}

CANDIDATES: dict[str, tuple[int, dict[str, Any]]] = {  # each with its number of seeds
    "fast": (3, {}),
    "30% masked": (3, _MORE_MASKS),
    "windows of 4": (3, _NARROW),
    "byte-level BPE": (3, _NARROW | {"vocab.kind": "bpe"}),
    "every other layer global": (3, _ALTERNATING),
    "a falling mask rate": (3, _NARROW | _FALLING),
    "long rows throughout": (3, _NARROW | {"train.seq_len": 128, "train.batch_size": 16, "train.long_fraction": 0}),
    "half the learning rate": (3, _NARROW | {"optimizer.learning_rate": 0.0033}),
    "a causal first stage": (1, _NARROW | _CAUSAL),
    "MLM alone": (1, _MLM_ALONE),
    "MLM alone, windows in the lower half": (1, _MLM_ALONE | {"model.windows": "by_size"}),
    "pairs with NSP": (1, _PAIRS | {"pretrain.nsp": True}),
    "pairs with SOP": (1, _PAIRS | {"pretrain.sop": True}),
    "DeBERTa-v3's objective": (1, _MLM_ALONE | _DEBERTA),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds wikipedia/, glue/, conll2003/ and squad/")
    parser.add_argument("--results", type=Path, required=True, help="a folder; runs that are in it are not repeated")
    flags = parser.parse_args()
    with Trials(flags.data, flags.results) as trials:
        started = {
            label: [trials.start(label, Trial("fast", SIZE | keys, TERAFLOPS, seed)) for seed in range(n)]
            for label, (n, keys) in CANDIDATES.items()
        }
        for label, futures in started.items():
            by_seed = [future.result().scores for future in futures]
            means = [f"{task} {statistics.mean(scores[task] for scores in by_seed):.3f}" for task in by_seed[0]]
            report(label, "  ".join(means) + f"  ({', '.join(format(scores['mean'], '.3f') for scores in by_seed)})")


if __name__ == "__main__":
    main()
