"""Fine-tune an encoder on GLUE over learning rates and seeds. The same command resumes."""

import argparse
import json
import statistics
from typing import Any

from jbert.cli.flags import add_model_flags, add_seed_flags, refuse_overrides
from jbert.config.convert import as_list
from jbert.progress import grid
from jbert.storage.files import to_path

_SWEPT = {"init": "--model", "data.train": "--data", "optimizer.learning_rate": "--learning-rates", "seed": "--seeds"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--data", required=True, metavar="DIR", help="the folder that holds SST-2/, MRPC/ and the rest")
    parser.add_argument("--workdir", default="runs/sweep", metavar="DIR", help="the runs' folder; default: %(default)s")
    parser.add_argument("--tasks", type=as_list, default=[], metavar="NAMES", help="GLUE tasks; default: all in --data")
    add_seed_flags(parser, 3, "three that suit the model")


def run(flags: argparse.Namespace) -> None:
    refuse_overrides(flags, "sweep", _SWEPT)
    from jbert.distributed import memory

    memory.reuse_freed_memory()
    from jbert.runs.sweep import Sweep

    sweep = Sweep(flags.model, to_path(flags.data), to_path(flags.workdir), flags.overrides)
    report = sweep.run(flags.tasks, flags.learning_rates, flags.seeds)
    print(json.dumps(report) if flags.json else _as_text(report, flags.workdir))


def _as_text(report: dict[str, Any], workdir: str) -> str:
    scores = report["scores"]

    def row(name: str, values: list[float]) -> list[str]:
        return [name, *(f"{100 * value:.1f}" for value in [*values, statistics.mean(values)])]

    ranges = [f"{100 * min(score['seeds']):.1f}-{100 * max(score['seeds']):.1f}" for score in scores.values()]
    rows = [
        ["", *scores, "mean"],
        row("this model, dev: median", [score["median"] for score in scores.values()]),
        ["  lowest to highest", *ranges, ""],
        ["  learning rate", *(f"{score['learning_rate']:g}" for score in scores.values()), ""],
        *(row(f"{name}, test", [values[column] for column in scores]) for name, values in report["published"].items()),
    ]
    notes = [
        "F1 for QQP and MRPC, Matthews for CoLA, Spearman for STS-B, and otherwise accuracy.",
        "The published rows are test scores. Dev scores, which also chose the rate and the epoch, run higher.",
    ]
    if report["submission"]:
        notes.append(f"{workdir}/submission.zip holds {len(report['submission'])} of the leaderboard's 11 files.")
    return grid(rows) + "\n\n" + "\n".join(notes)
