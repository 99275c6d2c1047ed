"""Each miniature against its trivial baseline, a student against MLM alone, and Longformer's cost by length."""

import argparse
import math
import statistics
import sys
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks.common import make_run, report
from jbert.config.loading import read_config_file, shipped_names
from jbert.distributed import memory
from jbert.distributed.hardware import GIB
from jbert.distributed.mesh import place
from jbert.runs.fit import fit
from jbert.training.records import read_metrics

_MOST_GROWTH = 5


def held_out_figures(name: str, workdir: Path, settings: dict[str, str | float]) -> dict[str, float]:
    fit(read_config_file(name, settings), workdir)
    return {key.removeprefix("eval/"): value for key, value in read_metrics(workdir)[-1].items() if "eval/" in key}


def beats(label: str, loss: float, baseline: str, limit: float) -> bool:
    return report(label, f"{loss:.3f}", f"under {limit:.3f}, {baseline}", loss < limit)


def miniatures(corpus: str, results: Path, names: list[str] | None) -> list[bool]:
    held = []
    # `mini/transformer` needs pairs, and has a benchmark of its own.
    for name in names or [name for name in shipped_names() if name.startswith("mini/") and name != "mini/transformer"]:
        found = held_out_figures(name, results / name, {"data.train": corpus})
        term = next(term for term in ("mlm", "lm", "plm", "seq2seq") if f"{term}_loss" in found)
        margin, baseline = (0, "guessing by frequency") if term == "mlm" else (1, "a nat under guessing by frequency")
        held.append(
            beats(f"{name}: {term.upper()} loss", found[f"{term}_loss"], baseline, found["unigram_loss"] - margin)
        )
        if share := found.get("replaced"):
            entropy = -share * math.log(share) - (1 - share) * math.log(1 - share)
            held.append(beats(f"{name}: detection loss", found["rtd_loss"], "the best constant guess", entropy))
        if "sop_accuracy" in found:
            report(f"{name}: sentence-order accuracy", f"{found['sop_accuracy']:.3f}")
        if "soft_loss" in found:
            alone = {"data.train": corpus, "pretrain.soft_weight": 0, "pretrain.cosine_weight": 0}
            limit = held_out_figures(name, results / f"{name}-alone", alone)["mlm_loss"]
            held.append(beats(f"{name}: MLM loss", found["mlm_loss"], "the same student with MLM alone", limit))
    return held


def longformer(corpus: str, layers: int, rounds: int) -> list[bool]:
    """One row a step, with the published width and window. The two lengths take turns."""
    shape = dict(layers=layers, hidden=768, heads=12, windows=(512,), max_positions=4096)
    settings = {f"model.{key}": value for key, value in shape.items()} | {"data.train": corpus, "train.batch_size": 1}
    cases = []
    for length in (1024, 4096):
        run = make_run("mini/longformer", settings | {"train.seq_len": length})
        ((stage, read, _),), trainer = run.dataset.stage_data, run.trainer
        inputs = place(trainer.mesh, read, stage.rows(0)), trainer.stop_votes(False), trainer.frozen
        cases.append((length, trainer.compile(read(np.arange(1)), 1), inputs, []))
    state = trainer.vectors.join(trainer.init())
    for _ in range(rounds + 1):
        for _, step, inputs, seconds in cases:
            started = time.perf_counter()
            state, _ = jax.block_until_ready(step(state, *inputs))
            seconds.append(time.perf_counter() - started)
    costs = [(statistics.median(seconds[1:]), memory.bytes_needed(step) / GIB) for _, step, _, seconds in cases]
    for (length, *_), (seconds, size) in zip(cases, costs, strict=True):
        report(f"a step of {layers} layers at length {length:,}", f"{seconds:.2f} s, {size:.2f} GiB")
    return [
        report(f"growth of its {what}", f"{long / short:.2f} times", str(_MOST_GROWTH), long / short <= _MOST_GROWTH)
        for what, short, long in zip(("time", "memory"), *costs, strict=True)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["miniatures", "longformer"])
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--results", type=Path, default=Path("runs"), help="finished runs in it are not repeated")
    parser.add_argument("--configs", nargs="+", help="default: all the miniatures")
    parser.add_argument("--layers", type=int, default=2, help="of the Longformer")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    if flags.part == "miniatures":
        return 0 if all(miniatures(flags.corpus, flags.results, flags.configs)) else 1
    return 0 if all(longformer(flags.corpus, flags.layers, flags.rounds)) else 1


if __name__ == "__main__":
    sys.exit(main())
