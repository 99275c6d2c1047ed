"""Fine-tune BERT-Tiny with jbert and with Transformers in turn, by one recipe, and compare scores and wall times."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import kept, report
from jbert.training.records import read_metrics


class Case(NamedTuple):
    train: str
    dev: str
    metric: str
    epochs: int
    margin: float = 0.01
    flags: tuple[str, ...] = ()


CASES = {
    "sst2": Case("glue/SST-2/train.tsv", "glue/SST-2/dev.tsv", "accuracy", 1),
    "mrpc": Case("glue/MRPC/train.tsv", "glue/MRPC/dev.tsv", "accuracy", 3, margin=0.03),
    "stsb": Case("glue/STS-B/train.tsv", "glue/STS-B/dev.tsv", "spearman", 3),
    # Each sentence alone, as Transformers reads them.
    "conll": Case(
        "conll2003/eng.train", "conll2003/eng.testa", "f1", 2, flags=("finetune.context=false", "train.batch_size=32")
    ),
    "squad": Case("squad/train-v1.1-subset.json.gz", "squad/xquad.en.json", "f1", 1),
}
BERT_TINY, RATE = "google/bert_uncased_L-2_H-128_A-2", 3e-4


def jbert_score(task: str, model: str, data: Path, seed: int, *settings: str) -> float:
    """Fine-tune with the task's config and these settings, and return the best epoch's score on the dev set."""
    case = CASES[task]
    settings += f"init={model}", f"data.train={data / case.train}", f"data.eval={data / case.dev}", f"seed={seed}"
    with tempfile.TemporaryDirectory() as workdir:
        flags = f"--config=finetune/{task}", f"--workdir={workdir}", *(f"--config.{setting}" for setting in settings)
        _output_of("jbert.train", *flags)
        return float(max(line.get(f"eval/{case.metric}", 0) for line in read_metrics(Path(workdir))))


def _output_of(module: str, *arguments: object) -> str:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def _score_and_seconds(program: str, task: str, model: str, data: Path, seed: int) -> tuple[float, float]:
    """Return the best epoch's score, and the seconds from starting Python to its exit."""
    case, started = CASES[task], time.perf_counter()
    if program == "jbert":
        recipe = f"finetune.epochs={case.epochs}", f"optimizer.learning_rate={RATE}"
        score = jbert_score(task, model, data, seed, *case.flags, *recipe)
    else:
        files = data / case.train, data / case.dev
        score = float(_output_of("benchmarks.finetuning_peer", task, model, *files, RATE, case.epochs, seed))
    return score, time.perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds glue/, conll2003/ and squad/")
    parser.add_argument("--results", type=Path, required=True, help="a folder; runs that are in it are not repeated")
    parser.add_argument("--model", default=BERT_TINY)
    parser.add_argument("--tasks", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="the first one's time is compared")
    flags = parser.parse_args()
    flags.results.mkdir(parents=True, exist_ok=True)
    held = []
    for task in flags.tasks:
        found: dict[str, list[list[float]]] = {"jbert": [], "Transformers": []}
        for seed in flags.seeds:
            for program, results in found.items():
                path = flags.results / f"{task}-{program}-{seed}.json"
                results.append(kept(path, partial(_score_and_seconds, program, task, flags.model, flags.data, seed)))
        for program, results in found.items():
            report(f"{task}, {program}", ", ".join(f"{score:.4f} in {seconds:.0f} s" for score, seconds in results))
        ours, theirs = (statistics.median(score for score, _ in results) for results in found.values())
        margin, ratio = CASES[task].margin, found["jbert"][0][1] / found["Transformers"][0][1]
        held.append(
            report(
                f"{task}: median, less Transformers'",
                f"{ours - theirs:+.4f}",
                f"±{margin}",
                abs(ours - theirs) <= margin,
            )
        )
        held.append(report(f"{task}: wall time over Transformers'", f"{ratio:.2f}", "under 1", ratio < 1))
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
