"""Fine-tune several models alike over seeds, and test the difference. The same command resumes."""

import argparse
import json
from typing import Any

from jbert.cli.flags import SEVERAL, add_config_flags, add_seed_flags, refuse_overrides, require_found
from jbert.config.convert import as_list
from jbert.errors import UserError
from jbert.progress import grid
from jbert.storage.files import to_path


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", **SEVERAL, help="two or more models, each compared with the first")
    add_config_flags(parser)
    parser.add_argument("--data", metavar="FILE", help="a test set to score; default: the runs' held-out data")
    parser.add_argument(
        "--workdir", default="runs/compare", metavar="DIR", help="the runs' folder; default: %(default)s"
    )
    add_seed_flags(parser, 5, "the config's. Each model keeps its best")


def run(flags: argparse.Namespace) -> None:
    varied = {"init": "--model", "seed": "--seeds"}
    varied |= {"optimizer.learning_rate": "only --learning-rates"} if flags.learning_rates else {}
    refuse_overrides(flags, "comparison", varied)
    if len(flags.model) < 2:
        raise UserError("There is only one model to compare. Pass --model twice.")
    if flags.seeds < 2:
        raise UserError("One seed cannot tell a difference from chance. Pass --seeds=2 or more; 5 is better.")
    require_found(test := as_list(flags.data))
    from jbert.distributed import memory

    memory.reuse_freed_memory()
    from jbert.runs.compare import Comparison

    comparison = Comparison(flags.model, flags.config, flags.overrides, to_path(flags.workdir))
    report = comparison.run(flags.learning_rates, flags.seeds, test)
    print(json.dumps(report) if flags.json else _as_text(report))


def _as_text(report: dict[str, Any]) -> str:
    first, *others = models = report["models"]
    rows = [[report["metric"], "median", "lowest", "highest", "learning rate"]]
    for model in models:
        scores = model["median"], min(model["seeds"]), max(model["seeds"])
        rows.append([model["model"], *(f"{score:.4f}" for score in scores), f"{model['learning_rate']:g}"])
    verdicts = []
    for model in others:
        low, high = model["interval"]
        verdict = (
            "no clear difference" if model["p_value"] >= 0.05 else "better" if model["difference"] > 0 else "worse"
        )
        verdicts.append(
            f"{model['model']} against {first['model']}: {verdict}.\n"
            f"  The mean difference is {model['difference']:+.4f} (95%: {low:+.4f} to {high:+.4f}; "
            f"p = {model['p_value']:.2g})."
        )
    where = report["scored_on"] or "the held-out data, which also chose the checkpoints"
    note = f"A paired t-test over {len(first['seeds'])} seeds, on {where}."
    return "\n\n".join([grid(rows), *verdicts, note])
