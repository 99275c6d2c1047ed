"""The suite's mean on its choosing rows at three fine-tuning rates, for four models of one width."""

import argparse
from pathlib import Path

from benchmarks import ladder, recipe_search
from benchmarks.common import report
from benchmarks.finetuning import BERT_TINY
from benchmarks.trials import Trial, Trials

RATES = (3e-4, 1e-3, 2e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds wikipedia/, glue/, conll2003/ and squad/")
    parser.add_argument("--results", type=Path, required=True, help="a folder; runs that are in it are not repeated")
    parser.add_argument("--laptop", required=True, help="the work directory that benchmarks.laptop trained")
    flags = parser.parse_args()
    fast = "fast", Trial("fast", recipe_search.SIZE, recipe_search.TERAFLOPS)
    with Trials(flags.data, flags.results) as trials:
        for rate in RATES:
            models = fast, ladder.baseline("ModernBERT", ladder.RUNGS[-1], 4e-3)
            started = {label: trials.start(label, trial, rate) for label, trial in models}
            scores = {label: future.result().scores for label, future in started.items()}
            for label, model in {"laptop": flags.laptop, "BERT-Tiny": BERT_TINY}.items():
                scores[label] = trials.suite.scores(model, flags.results / label / f"tuned at {rate:g}", 0, rate)
            for label, by_task in scores.items():
                report(f"{label}, fine-tuned at {rate:g}", f"{by_task['mean']:.3f}")


if __name__ == "__main__":
    main()
