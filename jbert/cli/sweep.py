"""How good is my encoder? Fine-tune it on GLUE over learning rates and seeds. The same command resumes."""

import argparse
import json
import statistics
from typing import Any

from jbert.cli.flags import add_model_flags, add_seed_flags
from jbert.config.convert import as_list
from jbert.errors import UserError
from jbert.progress import grid
from jbert.storage.files import to_path

_SWEPT = {"init": "--model", "data.train": "--data", "optimizer.learning_rate": "--learning-rates", "seed": "--seeds"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--data", required=True, metavar="DIR", help="the folder that holds SST-2/, MRPC/ and the rest")
    parser.add_argument("--workdir", default="runs/sweep", metavar="DIR", help="default: %(default)s")
    parser.add_argument("--tasks", type=as_list, default=[], metavar="NAMES", help="default: all that are in --data")
    add_seed_flags(parser, 3, "three that suit the model")


def run(flags: argparse.Namespace) -> None:
    for key in _SWEPT.keys() & flags.overrides.keys():
        raise UserError(f"The sweep sets {key} itself. Pass {_SWEPT[key]} in its place.")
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

    rows = [
        ["", *scores, "mean"],
        row("this model, dev: median", [score["median"] for score in scores.values()]),
        [
            "  lowest to highest",
            *("{:.1f}-{:.1f}".format(*(100 * end(score["seeds"]) for end in (min, max))) for score in scores.values()),
            "",
        ],
        ["  learning rate", *(f"{score['learning_rate']:g}" for score in scores.values()), ""],
        *(row(f"{name}, test", [found[column] for column in scores]) for name, found in report["published"].items()),
    ]
    notes = [
        "F1 for QQP and MRPC, Matthews for CoLA, Spearman for STS-B, and otherwise accuracy.",
        "The published rows are test scores. Dev scores, which also chose the rate and the epoch, run higher.",
    ]
    if report["submission"]:
        notes.append(f"{workdir}/submission.zip holds {len(report['submission'])} of the leaderboard's 11 files.")
    return grid(rows) + "\n\n" + "\n".join(notes)
