"""Train `tiny` in jbert and in Transformers, from the same weights on the same batches and masks, and compare.

jbert's run is kept in OUTPUT/jbert and the peer's figures in OUTPUT/transformers.json. Neither is done twice.
"""

import argparse
import functools
import sys
from pathlib import Path

import jax
import torch
from matplotlib.figure import Figure

from benchmarks.common import make_run, report
from benchmarks.peer import Peer
from jbert.config.loading import GivenConfig
from jbert.config.sections import PUBLISHED_VOCABULARY
from jbert.runs.fit import fit
from jbert.runs.run import Run
from jbert.storage.files import read_json, write_json
from jbert.training.records import Line
from jbert.types import add_stats, means


def train_peer(run: Run) -> list[Line]:
    torch.manual_seed(run.config.seed)
    peer = Peer(run.config, run.task.tokenizer.size)
    peer.load(run.trainer.init().params)
    ((stage, rows, held_out),) = run.dataset.stage_data
    (held_out_batches,) = held_out.batches(run.trainer).values()
    masked = jax.jit(lambda batch, step: run.task.prepare(batch, run.trainer.keys(step)[0]))
    lines = []
    for step in range(stage.stop + 1):
        if step % run.config.train.eval_every == 0 or step == stage.stop:
            figures = means(functools.reduce(add_stats, map(peer.evaluate, held_out_batches), {}))
            lines.append({"step": step, **{f"eval/{name}": value for name, value in figures.items()}})
            print("Transformers:", lines[-1], file=sys.stderr, flush=True)
        if step < stage.stop:
            peer.step_packed(masked(rows(stage.rows(step)), step))
    return lines


def plot(ours: list[Line], theirs: list[Line], path: Path) -> None:
    figure = Figure(figsize=(7, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for label, lines, style in [("jbert", ours, "o-"), ("Transformers", theirs, "x:")]:
        axes.plot([line["step"] for line in lines], [line["eval/mlm_loss"] for line in lines], style, label=label)
    axes.axhline(ours[-1]["eval/unigram_loss"], color="#777777", linestyle="--", label="guessing by frequency")
    axes.set(xlabel="step", ylabel="held-out MLM loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--tokenizer", default=PUBLISHED_VOCABULARY)
    flags = parser.parse_args()
    data = {"data.train": flags.corpus, "data.tokenizer": flags.tokenizer}
    run = make_run(
        "tiny",
        {
            **data,
            "train.steps": flags.steps,
            "train.batch_size": 32,
            "train.seq_len": 128,
            "train.eval_every": 250,
            "train.eval_batches": 16,
        },
    )

    flags.output.mkdir(parents=True, exist_ok=True)
    if not (peer_file := flags.output / "transformers.json").exists():
        write_json(peer_file, train_peer(run))
    theirs = read_json(peer_file)
    lines = fit(GivenConfig(run.config), flags.output / "jbert").lines
    ours = [line for line in lines if "eval/mlm_loss" in line]
    plot(ours, theirs, flags.output / "learning.png")

    for name in ("mlm_loss", "mlm_accuracy", "nsp_loss", "nsp_accuracy"):
        report(
            f"held-out {name}, jbert and Transformers",
            f"{ours[-1][f'eval/{name}']:.3f}  {theirs[-1][f'eval/{name}']:.3f}",
        )
    loss, unigram = ours[-1]["eval/mlm_loss"], ours[-1]["eval/unigram_loss"]
    gap = abs(loss - theirs[-1]["eval/mlm_loss"])
    held = [
        report(f"under the unigram loss of {unigram:.3f} by", f"{unigram - loss:.3f}", "0.3", unigram - loss > 0.3),
        report("distance from Transformers", f"{gap:.3f}", "0.05", gap <= 0.05),
    ]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
