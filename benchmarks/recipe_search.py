"""What the fast recipe was chosen from: changes to one start, each by itself, at two sizes and equal compute."""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.common import report
from benchmarks.trials import Trial, Trials

SIZES = ((64, 2, 1.5, 8, 0.011), (128, 4, 5.0, 16, 0.0057))  # width, depth, teraflops, and the start's batch and rate


def candidates(width: int, depth: int, teraflops: float, batch: int, rate: float) -> dict[str, Trial]:
    def windows(window: int) -> dict[str, Any]:
        return {"model.windows": (window,) * (depth // 2) + (0,) * (depth - depth // 2)}

    size = {"model.hidden": width, "model.layers": depth}
    start = size | windows(8) | {"optimizer.learning_rate": rate}
    start |= {"train.batch_size": batch, "train.seq_len": 128, "train.long_fraction": 0}

    def trial(settings: dict[str, Any] | None = None, **ideas: Any) -> Trial:
        return Trial("fast", start | (settings or {}), teraflops, **ideas)

    def shapes(first: tuple[int, int], second: tuple[int, int], second_share: float) -> Trial:
        keys = ("batch_size", "seq_len", "long_batch_size", "long_seq_len", "long_fraction")
        return trial({f"train.{key}": own for key, own in zip(keys, (*first, *second, second_share), strict=True)})

    return {
        "the start": trial(),
        "the start, second seed": trial({"seed": 1}),
        "twice the rate": trial({"optimizer.learning_rate": 2 * rate}),
        "half the rate": trial({"optimizer.learning_rate": rate / 2}),
        "half the batch": trial({"train.batch_size": batch // 2}),
        "ModernBERT's windows": trial({"model.windows": (0, 128, 128)}),
        "windows of 4": trial(windows(4)),
        "windows of 16": trial(windows(16)),
        "windows in every layer but the first": trial({"model.windows": (0,) + (8,) * (depth - 1)}),
        "weights drawn at 0.02": trial({"model.init_std": 0.02}),
        "output projections at zero": trial(zero_outputs=True),
        "a unigram bias": trial({"pretrain.unigram_bias": True}),
        "twice the feed-forward": trial({"model.feed_forward": 3 * width}),
        "40% masked": trial({"pretrain.mask_rate": 0.4}),
        "30% masked, then 15%": trial(ending=(0.3, {"pretrain.mask_rate": 0.15})),
        "half the batch, then twice": shapes((batch // 2, 128), (2 * batch, 128), 0.2),
        "rows of 32, then of 128": shapes((4 * batch, 32), (batch, 128), 0.25),
        "mixed lengths at the end": trial(ending=(0.2, {"pretrain.short_rate": 0.5})),
        "the last fifth's weights averaged": trial(averaged_share=0.2),
        "replaced-token detection first": trial(detection_share=0.3),
        "fast": Trial("fast", size, teraflops),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, required=True)
    parser.add_argument("--results", type=Path, required=True, help="a folder; runs that are in it are not repeated")
    flags = parser.parse_args()
    by_size = {size[:2]: candidates(*size) for size in SIZES}
    with Trials(flags.corpus, flags.results) as trials:
        started = {
            label: [trials.start(f"{width}x{depth} {label}", own[label]) for (width, depth), own in by_size.items()]
            for label in next(iter(by_size.values()))
        }
        for label, futures in started.items():
            report(label, "  ".join(f"{future.result().tuning_loss:.3f}" for future in futures))


if __name__ == "__main__":
    main()
