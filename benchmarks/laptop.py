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

from benchmarks.common import kept, measured, novels, report
from benchmarks.finetuning import BERT_TINY, jbert_score

TASKS, SEEDS = ("sst2", "mrpc", "stsb", "conll"), (0, 1, 2)


def _minutes_to_train(data: Path, workdir: Path) -> float:
    if workdir.exists():
        sys.exit(f"{workdir} holds a run that was cut off, whose time is unknown. Delete it.")
    corpora = f"--config.data.train={data / 'wikipedia'},{novels(data, workdir.parent)}", "--config.data.weights=85,15"
    flags = "--config=laptop", f"--workdir={workdir}", *corpora
    return measured(sys.executable, "-m", "jbert.train", *flags)[0] / 60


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
    minutes = kept(flags.results / "minutes.json", partial(_minutes_to_train, flags.data, workdir))
    held = [report("minutes to train", f"{minutes:.1f}", "60 or fewer", minutes <= 60)]

    models = {"laptop": str(workdir), "BERT-Tiny": BERT_TINY}
    with ThreadPoolExecutor(2) as threads:  # so small a model leaves most of a second core idle

        def start(label: str, measure: Callable[[], float]) -> Callable[[], float]:
            return threads.submit(kept, flags.results / f"{label}.json", measure).result

        grammar = {name: start(f"{name} blimp", partial(_blimp, model, flags.data)) for name, model in models.items()}
        runs = {
            (name, task): [
                start(f"{name} {task} {seed}", partial(jbert_score, task, model, flags.data, seed)) for seed in SEEDS
            ]
            for name, model in models.items()
            for task in TASKS
        }
    medians = {}
    for (name, task), results in runs.items():
        scores = [result() for result in results]
        medians[name, task] = statistics.median(scores)
        report(f"{name}, {task}", f"{medians[name, task]:.3f} ({min(scores):.3f} to {max(scores):.3f})")
    for name, result in grammar.items():
        report(f"{name}, BLiMP", f"{result():.3f}")
    for task in TASKS:
        lead = medians["laptop", task] - medians["BERT-Tiny", task]
        held.append(report(f"{task}, less BERT-Tiny's", f"{lead:+.3f}", "0 or more", lead >= 0))
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
