"""The fast recipe beside BERT's and ModernBERT's, at three sizes."""

import argparse
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import report
from benchmarks.trials import Outcome, Trial, Trials
from jbert.config.sizing import by_size


class Rung(NamedTuple):
    width: int
    depth: int
    teraflops: float

    def __str__(self) -> str:
        return f"{self.depth} layers of {self.width}"


class Baseline(NamedTuple):
    config: str
    first_rate: float
    target: float  # the share of its compute with which the fast recipe is to reach its loss


RUNGS = (Rung(64, 2, 1.2), Rung(96, 2, 4), Rung(128, 3, 12))
BASELINES = {"BERT": Baseline("tiny", 2e-3, 1 / 5), "ModernBERT": Baseline("mini/modernbert", 4e-3, 1 / 2)}
FACTORS = (0.5, 1, 2)  # of the rule's rate
_FEWEST_STEPS = 20

ByRate = dict[float, Outcome]


def _settings(name: str, rung: Rung) -> dict[str, Any]:
    """A baseline has the fast recipe's width, depth, heads and tokens in a step, all in rows of the full length."""
    size = {"model.hidden": rung.width, "model.layers": rung.depth}
    if name == "fast":
        return size
    rules = by_size(rung.width, rung.depth)
    size |= {"model.heads": rules["model.heads"], "train.batch_size": rules["train.long_batch_size"]}
    if name == "BERT":
        return size
    return size | {"model.feed_forward": 3 * rung.width // 2, "model.windows": (0, 128, 128)}


def _outcomes(trials: Trials, name: str, rung: Rung, *rates: float) -> ByRate:
    config = BASELINES[name].config if name in BASELINES else name
    started = {
        rate: trials.start(
            f"ladder {name} {rung} {rung.teraflops:g} {rate:g}",
            Trial(config, _settings(name, rung) | {"optimizer.learning_rate": rate}, rung.teraflops),
        )
        for rate in rates
    }
    return {rate: future.result() for rate, future in started.items()}


def _best(outcomes: ByRate) -> float:
    return min(outcomes, key=lambda rate: outcomes[rate].tuning_loss)


def baseline_runs(trials: Trials, name: str) -> list[ByRate]:
    """On each rung: the best rate of the rung below, half of it, and a third rate on the side of the better one."""
    rate, ladder = BASELINES[name].first_rate, []
    for rung in RUNGS:
        outcomes = _outcomes(trials, name, rung, rate, rate / 2)
        outcomes |= _outcomes(trials, name, rung, 2 * rate if _best(outcomes) == rate else rate / 4)
        ladder.append(dict(sorted(outcomes.items())))
        rate = _best(outcomes)
    return ladder


def _rule_rate(rung: Rung) -> float:
    return by_size(rung.width, rung.depth)["optimizer.learning_rate"]


def shorter_runs(trials: Trials, rung: Rung, whole: Outcome, loss: float) -> list[Outcome]:
    """Whole runs of the fast recipe at the rule's rate, each half as long as the last, until one ends above `loss`."""
    outcomes = [whole]
    while outcomes[-1].reported_loss < loss and outcomes[-1].steps >= 2 * _FEWEST_STEPS:
        rung = rung._replace(teraflops=rung.teraflops / 2)
        outcomes += _outcomes(trials, "fast", rung, _rule_rate(rung)).values()
    return outcomes


def teraflops_to(loss: float, outcomes: list[Outcome]) -> float:
    """Between the two runs on either side, by the logarithm of the compute. Past the shortest run, that run's."""
    losses, logarithms = [own.reported_loss for own in outcomes], [math.log(own.teraflops) for own in outcomes]
    return math.exp(np.interp(loss, losses, logarithms, left=math.inf))


def plot(curves: list[list[Outcome]], baselines: dict[str, list[Outcome]], path: Path) -> None:
    figure = Figure(figsize=(8, 3.2), dpi=100, layout="constrained")
    for index, axes in enumerate(figure.subplots(1, len(RUNGS), sharey=True)):
        compute, losses = zip(*((own.teraflops, own.reported_loss) for own in curves[index]), strict=True)
        axes.plot(compute, losses, marker="o", markersize=4, label="fast")
        for name, outcomes in baselines.items():
            (mark,) = axes.plot(outcomes[index].teraflops, outcomes[index].reported_loss, "s", label=name)
            axes.axhline(outcomes[index].reported_loss, color=mark.get_color(), linestyle=":", linewidth=1)
        axes.set(xscale="log", xlabel="TFLOP of a whole run", title=str(RUNGS[index]))
        axes.set_xticks(compute, [f"{own:.2g}" for own in compute])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set(ylabel="held-out MLM loss")
    figure.axes[0].legend(frameon=False, loc="lower left")
    figure.savefig(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, required=True)
    parser.add_argument("--results", type=Path, required=True, help="a folder; runs that are in it are not repeated")
    flags = parser.parse_args()
    with Trials(flags.corpus, flags.results) as trials, ThreadPoolExecutor(len(BASELINES) + len(RUNGS)) as threads:
        started = {name: threads.submit(baseline_runs, trials, name) for name in BASELINES}
        fast = [_outcomes(trials, "fast", rung, *(own * _rule_rate(rung) for own in FACTORS)) for rung in RUNGS]
        runs = {name: future.result() for name, future in started.items()}
        best = {name: [outcomes[_best(outcomes)] for outcomes in ladder] for name, ladder in runs.items()}

        def curve(index: int) -> list[Outcome]:
            rung, worst = RUNGS[index], max(outcomes[index].reported_loss for outcomes in best.values())
            return shorter_runs(trials, rung, fast[index][_rule_rate(rung)], worst)

        curves = list(threads.map(curve, range(len(RUNGS))))
    plot(curves, best, flags.results / "ladder.png")

    held = []
    for index, rung in enumerate(RUNGS):
        for name, ladder in (runs | {"fast": fast}).items():
            losses = "  ".join(f"{rate:g}: {own.reported_loss:.3f}" for rate, own in ladder[index].items())
            report(f"{rung}, {name}", f"{losses}  (chosen: {_best(ladder[index]):g})")
        for name, outcomes in best.items():
            share = teraflops_to(outcomes[index].reported_loss, curves[index]) / outcomes[index].teraflops
            label, target = f"  share of the compute to {name}'s loss", BASELINES[name].target
            if rung == RUNGS[-1]:
                held.append(report(label, f"{share:.3f}", f"{target:g} or less", share <= target))
            else:
                report(label, f"{share:.3f}")
    top, factor = fast[-1], _best(fast[0]) / _rule_rate(RUNGS[0])
    cost = top[factor * _rule_rate(RUNGS[-1])].reported_loss - top[_best(top)].reported_loss
    held.append(report("the lowest rung's best rate, carried to the top, costs", f"{cost:.3f}", "0.03", cost <= 0.03))
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
