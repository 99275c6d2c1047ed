"""The fast recipe beside BERT's and ModernBERT's, at three sizes, by held-out loss and by the suite's mean."""

import argparse
import sys
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.common import report
from benchmarks.trials import Outcome, Trial, Trials
from jbert.config.sizing import by_size


class Rung(NamedTuple):
    width: int
    depth: int
    teraflops: float

    def __str__(self) -> str:
        return f"{self.depth}x{self.width} {self.teraflops:g}"


RUNGS = (Rung(64, 2, 1.2), Rung(96, 2, 4), Rung(128, 3, 12))
BASELINES = {"BERT": "tiny", "ModernBERT": "mini/modernbert"}
RATES = {"BERT": (5e-4, 1e-3, 2e-3), "ModernBERT": (1e-3, 2e-3, 4e-3)}


def _start_fast(trials: Trials, rung: Rung) -> Future[Outcome]:
    """The fast recipe gets its rule's rate and no other."""
    size = {"model.hidden": rung.width, "model.layers": rung.depth}
    return trials.start(f"fast {rung}", Trial("fast", size, rung.teraflops))


def baseline(name: str, rung: Rung, rate: float) -> tuple[str, Trial]:
    """Return a label and a trial with the fast recipe's size, vocabulary and tokens in a step, all in long rows."""
    rules = by_size(rung.width, rung.depth)
    settings: dict[str, Any] = {"model.hidden": rung.width, "model.layers": rung.depth, "vocab.cased": True}
    settings |= {"model.heads": rules["model.heads"], "train.batch_size": rules["train.long_batch_size"]}
    settings |= {"vocab.size": rules["vocab.size"], "vocab.kind": "wordpiece", "optimizer.learning_rate": rate}
    if name == "ModernBERT":
        settings |= {"model.feed_forward": rules["model.feed_forward"], "model.windows": (0, 128, 128)}
    return f"{name} {rung} {rate:g}", Trial(BASELINES[name], settings, rung.teraflops)


def _reported_mean(trials: Trials, label: str, futures: list[Future[Outcome]]) -> float:
    """Print the reported scores of the run that is best on the choosing rows, and return their mean."""
    best = max((future.result() for future in futures), key=lambda outcome: outcome.scores["mean"])
    scores = trials.suite.reported_scores(best.folder)
    report(label, f"loss {best.loss:.3f}  " + "  ".join(f"{task} {score:.3f}" for task, score in scores.items()))
    return scores["mean"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds wikipedia/, glue/, conll2003/ and squad/")
    parser.add_argument("--results", type=Path, required=True, help="a folder; runs that are in it are not repeated")
    flags = parser.parse_args()
    top, half = RUNGS[-1], RUNGS[-1]._replace(teraflops=RUNGS[-1].teraflops / 2)
    with Trials(flags.data, flags.results) as trials:
        started = {(half, "fast"): [_start_fast(trials, half)]}
        for rung in reversed(RUNGS):
            started[rung, "fast"] = [_start_fast(trials, rung)]
            for name, rates in RATES.items():
                started[rung, name] = [trials.start(*baseline(name, rung, rate)) for rate in rates]
        means = {key: _reported_mean(trials, f"{key[1]}, {key[0]} TFLOP", futures) for key, futures in started.items()}
    lead = means[half, "fast"] - means[top, "ModernBERT"]
    holds = report("fast at half the compute, less ModernBERT's mean", f"{lead:+.3f}", "0 or more", lead >= 0)
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
