"""`fast_tiny` against `tiny`: the time to tiny's loss, what each choice gives, and fine-tuning after equal time."""

import argparse
import math
import re
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.common import report
from benchmarks.trials import Point, Trial, Trials
from jbert import load_config
from jbert.config.loading import read_config
from jbert.runs.fit import fit
from jbert.training.records import read_metrics

SEEDS = (0, 1, 2)
TINY_STEPS, TINY_RATES = 2000, (1e-3, 2e-3, 4e-3)
MOST_STEPS, MOST_TIME = 500, 0.25

# tiny's model, trained as fast_tiny is. ModernBERT has no NSP head, so NSP is tried here too.
_FAST = load_config("fast_tiny")
_BERT = {
    **{f"{part}.{key}": value for part in ("optimizer", "pretrain") for key, value in _FAST[part].items()},
    **{f"model.{key}": _FAST.model[key] for key in ("dropout", "attention_dropout", "init_std")},
    "train.steps": _FAST.train.steps,
}


def _two_shapes(first: tuple[int, int], second: tuple[int, int], second_share: float) -> dict[str, float]:
    keys = ("batch_size", "seq_len", "long_batch_size", "long_seq_len", "long_fraction")
    return {f"train.{key}": value for key, value in zip(keys, (*first, *second, second_share), strict=True)}


ABLATIONS = {
    "as it stands": Trial("fast_tiny", {}),
    "BERT's layout": Trial("tiny", _BERT),
    "BERT's layout, with NSP": Trial("tiny", _BERT | {"pretrain.nsp": True}),
    "no window": Trial("fast_tiny", {"model.windows": (0,)}),
    "a window of 16": Trial("fast_tiny", {"model.windows": (0, 16)}),
    "weights drawn at 0.02": Trial("fast_tiny", {"model.init_std": 0.02}),
    "AdamW at 3e-3": Trial("fast_tiny", {"optimizer.name": "adamw", "optimizer.learning_rate": 3e-3}),
    "AdamW at 6e-3": Trial("fast_tiny", {"optimizer.name": "adamw"}),
    "no unigram bias": Trial("fast_tiny", {"pretrain.unigram_bias": False}),
    "dropout 0.1": Trial("fast_tiny", {"model.dropout": 0.1, "model.attention_dropout": 0.1}),
    "decay straight after the warm-up": Trial("fast_tiny", {"optimizer.steady_fraction": 0}),
    "15% masked": Trial("fast_tiny", {"pretrain.mask_rate": 0.15}),
    "30% masked, then 15%": Trial("fast_tiny", {}, second_half={"pretrain.mask_rate": 0.15}),
    "64 x 64, then 32 x 128": Trial("fast_tiny", _two_shapes((64, 64), (32, 128), 1 / 4)),
    "16 x 128, then 64 x 128": Trial("fast_tiny", _two_shapes((16, 128), (64, 128), 1 / 3)),
}
TASKS = {
    "sst2": ("glue/SST-2/train.tsv", "glue/SST-2/dev.tsv", "accuracy", 1),
    "conll": ("conll2003/eng.train", "conll2003/eng.testa", "f1", 2),
}


def tiny_curve(trials: Trials, rate: float, seed: int) -> list[Point]:
    settings = {"train.steps": TINY_STEPS, "optimizer.learning_rate": rate, "seed": seed}
    return trials.curve(f"tiny-{rate}-{seed}", Trial("tiny", settings))


def fast_curve(trials: Trials, seed: int) -> list[Point]:
    return trials.curve(f"fast-{seed}", Trial("fast_tiny", {"seed": seed}))


def best_rate(trials: Trials) -> float:
    losses = {rate: tiny_curve(trials, rate, SEEDS[0])[-1].loss for rate in TINY_RATES}
    report("tiny's loss by learning rate", ", ".join(f"{loss:.3f} at {rate}" for rate, loss in losses.items()))
    return min(losses, key=losses.__getitem__)


def plot(curves: dict[str, list[list[Point]]], target: float, path: Path) -> None:
    figure = Figure(figsize=(7, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for index, (name, runs) in enumerate(curves.items()):
        for run in runs:
            _, seconds, losses = zip(*run, strict=True)
            axes.plot(seconds, losses, ".-", color=f"C{index}", label=name if run is runs[0] else None)
    axes.axhline(target, color="#777777", linestyle="--", label=f"tiny after {TINY_STEPS:,} steps")
    axes.set(xlabel="seconds, compilation included", ylabel="held-out MLM loss", xlim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


def race(trials: Trials, picture: Path) -> list[bool]:
    rate = best_rate(trials)
    pairs = [(tiny_curve(trials, rate, seed), fast_curve(trials, seed)) for seed in SEEDS]
    tiny, fast = map(list, zip(*pairs, strict=True))
    for name, runs in {"tiny": tiny, "fast_tiny": fast}.items():
        ends = ", ".join(f"{run[-1].loss:.3f} in {run[-1].seconds:.0f} s" for run in runs)
        report(f"{name} after {runs[0][-1].step:,} steps", ends)
    _, whole_time, target = map(statistics.median, zip(*(run[-1] for run in tiny), strict=True))
    plot({"tiny": tiny, "fast_tiny": fast}, target, picture)
    never = (math.inf,) * 3
    arrivals = [next((point for point in run if point.loss <= target), never) for run in fast]
    steps, seconds, _ = map(statistics.median, zip(*arrivals, strict=True))
    share = seconds / whole_time
    return [
        report(f"fast_tiny's steps to {target:.3f}", f"{steps:.0f}", str(MOST_STEPS), steps <= MOST_STEPS),
        report("  and its share of tiny's time", f"{seconds:.0f} s, {share:.2f}", str(MOST_TIME), share <= MOST_TIME),
    ]


def ablate(trials: Trials) -> list[bool]:
    for label, trial in ABLATIONS.items():
        curve = trials.curve(re.sub(r"\W+", "-", label), trial)
        report(label, f"{curve[-1].loss:.3f}")
    return []


def fine_tuned_score(model: Path, task: str, data: Path, seed: int) -> float:
    (train, dev, metric, epochs), workdir = TASKS[task], model.with_name(f"{model.name}-{task}")
    settings = {"init": model, "data.train": data / train, "data.eval": data / dev, "finetune.epochs": epochs}
    fit(read_config(f"finetune/{task}", {key: str(value) for key, value in settings.items()} | {"seed": seed}), workdir)
    return max(line.get(f"eval/{metric}", 0) for line in read_metrics(workdir))


def transfer(trials: Trials, data: Path) -> list[bool]:
    rate = best_rate(trials)
    allowed = statistics.median(tiny_curve(trials, rate, seed)[-1].seconds for seed in SEEDS)
    short = [fast_curve(trials, seed) for seed in SEEDS]
    steps = statistics.median(
        math.floor((allowed - first.seconds) / (last.seconds - first.seconds) * last.step) for first, *_, last in short
    )
    losses = [
        trials.curve(f"long-{seed}", Trial("fast_tiny", {"train.steps": steps, "seed": seed}))[-1].loss
        for seed in SEEDS
    ]
    report(f"fast_tiny after the {steps:,} steps that fit in {allowed:.0f} s", ", ".join(f"{x:.3f}" for x in losses))
    held = []
    for task in TASKS:
        medians = []
        for name, label in {"tiny": f"tiny-{rate}", "fast_tiny": "long"}.items():
            scores = [fine_tuned_score(trials.model(f"{label}-{seed}"), task, data, seed) for seed in SEEDS]
            report(f"{task}, from {name}", ", ".join(f"{score:.4f}" for score in scores))
            medians.append(statistics.median(scores))
        lead = medians[1] - medians[0]
        held.append(report(f"{task}: fast_tiny's median, less tiny's", f"{lead:+.4f}", "0", lead >= 0))
    return held


def main() -> int:
    parts = ["race", "ablation", "transfer"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds wikipedia/, glue/ and conll2003/")
    parser.add_argument("--results", type=Path, required=True, help="a folder; runs that are in it are not repeated")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    flags = parser.parse_args()
    trials = Trials(str(flags.data / "wikipedia"), flags.results)
    held = race(trials, flags.results / "recipe.png") if "race" in flags.parts else []
    held += ablate(trials) if "ablation" in flags.parts else []
    held += transfer(trials, flags.data) if "transfer" in flags.parts else []
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
