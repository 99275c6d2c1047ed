"""On a corpus: how full the rows are, the input pipeline's speed, the wait for it, and the compilations."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks.common import make_run, report
from jbert.config.loading import GivenConfig
from jbert.config.sections import PUBLISHED_VOCABULARY
from jbert.distributed.mesh import place
from jbert.runs.fit import fit


def fullness(data: dict[str, str]) -> list[bool]:
    held = []
    run = make_run("base", data)
    for (stage, rows, _), least in zip(run.dataset.stage_data, (0.97, 0.99), strict=True):
        started = time.perf_counter()
        batches = (place(run.trainer.mesh, rows, stage.rows(stage.start + step)) for step in range(400))
        filled = [np.asarray(batch.tokens.segment_ids) > 0 for batch in batches]
        speed = np.sum(filled) / (time.perf_counter() - started)
        share = np.mean(filled)
        held.append(report(f"rows filled at length {stage.seq_len}", f"{share:.2%}", f"{least:.0%}", share >= least))
        label = f"input pipeline alone at length {stage.seq_len}"
        held.append(report(label, f"{speed:,.0f} tokens/s", "2,000,000", speed >= 2e6))
    return held


def loop_overheads(data: dict[str, str]) -> list[bool]:
    """A real run of `tiny`, whose steps are the shortest and so the hardest to keep fed, at both lengths."""
    settings = {"train.steps": 30, "train.batch_size": 8, "train.long_fraction": 0.2, "train.eval_batches": 1}
    config = make_run("tiny", data | settings | {"train.log_every": 6, "train.save_every": 10}).config
    compiled = []

    def count(event: str, _: float, fun_name: str = "", **__: object) -> None:
        if event.endswith("backend_compile_duration") and "train_step" in fun_name:
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(count)
    with tempfile.TemporaryDirectory() as workdir:
        wait = max(line["input_wait"] for line in fit(GivenConfig(config), Path(workdir)).lines[1:])
    return [
        report("step time spent waiting for input, worst interval", f"{wait:.2%}", "under 2%", wait < 0.02),
        report("compilations of the step in two phases", str(len(compiled)), "2", len(compiled) == 2),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--tokenizer", default=PUBLISHED_VOCABULARY)
    flags = parser.parse_args()
    data = {"data.train": flags.corpus, "data.tokenizer": flags.tokenizer}
    held = fullness(data) + loop_overheads(data)
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
