"""Train the `laptop` config on Wikipedia and books, and score it beside the published BERT-Tiny."""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import finetuning
from benchmarks.common import measured, novels, report

TASKS, SEEDS = ("sst2", "mrpc", "stsb", "conll"), (0, 1, 2)
# For both models the best of 3e-4, 1e-3 and 3e-3, on a fifth held out of STS-B's and CoNLL's training rows.
_RATE = 1e-3
_MARGIN = 0.03


def _kept(path: Path, measure: Callable[[], float]) -> float:
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return float(path.read_text())


def _minutes_to_train(data: Path, workdir: Path) -> float:
    if workdir.exists():
        sys.exit(f"{workdir} holds a run that was cut off, whose time is unknown. Delete it.")
    corpora = f"--config.data.train={data / 'wikipedia'},{novels(data, workdir.parent)}", "--config.data.weights=85,15"
    flags = "--config=laptop", f"--workdir={workdir}", *corpora
    return measured(sys.executable, "-m", "jbert.train", *flags)[0] / 60


def _fine_tuned(model: str, task: str, data: Path, seed: int) -> float:
    return finetuning.run("jbert", task, model, data, seed, _RATE)[0]


def _blimp(model: str, data: Path) -> float:
    command = ["jbert", "evaluate", f"--model={model}", "--task=blimp", f"--data={data / 'blimp'}", "--json"]
    return json.loads(subprocess.check_output([sys.executable, "-m", *command]))["accuracy"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="wikipedia/, gutenberg/, glue/, conll2003/, blimp/")
    parser.add_argument("--results", type=Path, required=True, help="a folder; runs that are in it are not repeated")
    flags = parser.parse_args()
    flags.results.mkdir(parents=True, exist_ok=True)
    workdir = flags.results / "laptop"
    minutes = _kept(flags.results / "minutes.json", partial(_minutes_to_train, flags.data, workdir))
    held = [report("minutes to train", f"{minutes:.1f}", "60 or fewer", minutes <= 60)]

    models = {"laptop": str(workdir), "BERT-Tiny": finetuning.BERT_TINY}
    means, blimp = {}, {}
    with ThreadPoolExecutor(2) as threads:  # so small a model leaves most of a second core idle

        def start(label: str, measure: Callable[[], float]) -> Callable[[], float]:
            return threads.submit(_kept, flags.results / f"{label}.json", measure).result

        grammar = {name: start(f"{name} blimp", partial(_blimp, model, flags.data)) for name, model in models.items()}
        runs = {
            (name, task): [
                start(f"{name} {task} {seed}", partial(_fine_tuned, model, task, flags.data, seed)) for seed in SEEDS
            ]
            for name, model in models.items()
            for task in TASKS
        }
    for name in models:
        medians = []
        for task in TASKS:
            scores = [result() for result in runs[name, task]]
            medians.append(statistics.median(scores))
            report(f"{name}, {task}", f"{medians[-1]:.3f} ({min(scores):.3f} to {max(scores):.3f})")
        means[name], blimp[name] = statistics.mean(medians), grammar[name]()
        report(f"{name}, their mean and BLiMP", f"{means[name]:.3f}  {blimp[name]:.3f}")
    lead, blimp_lead = means["laptop"] - means["BERT-Tiny"], blimp["laptop"] - blimp["BERT-Tiny"]
    held.append(report("the mean, less BERT-Tiny's", f"{lead:+.3f}", f"-{_MARGIN} or more", lead >= -_MARGIN))
    held.append(report("BLiMP, less BERT-Tiny's", f"{blimp_lead:+.3f}", "above 0", blimp_lead > 0))
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
