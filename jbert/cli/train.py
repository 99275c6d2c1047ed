"""Pre-train or fine-tune a model. The same command resumes it."""

from __future__ import annotations

import argparse
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from jbert.cli import check
from jbert.cli.flags import add_config_flags, positive
from jbert.config.loading import read_config_file
from jbert.data.sources.file import PYTHON_DOCS
from jbert.errors import UserError
from jbert.storage.files import to_path

if TYPE_CHECKING:
    from jbert.runs.fit import Result


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, required=False)
    parser.add_argument(
        "--workdir", metavar="DIR", help="the run's folder, also on gs://; default: runs/CONFIG. Alone, it resumes"
    )
    many = parser.add_argument_group("several hosts, which find each other unaided on TPUs and under Slurm")
    many.add_argument("--coordinator", metavar="HOST:PORT", help="the address at which host 0 listens")
    many.add_argument("--hosts", type=positive, metavar="N", help="how many processes run this command")
    many.add_argument("--host-index", type=int, metavar="I", help="this process's number, from 0")
    many.add_argument(
        "--start-timeout", type=positive, default=45, metavar="SECONDS", help="how long to wait for others; default: 45"
    )
    check.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    given = read_config_file(flags.config, flags.overrides) if flags.config else None
    if given:
        given.config.require_inputs()
    elif not flags.workdir:
        raise UserError("There is nothing to train. Pass --config to start a run, or --workdir to resume one.")
    name = flags.workdir or f"runs/{Path(flags.config).stem}"
    if flags.check:
        check.run(flags, given, name)
        return
    check.refuse_stray_flags(flags)
    workdir = to_path(name)

    # These are imported late, so that the mistakes above are reported without waiting for JAX.
    from jbert.distributed import hosts, memory

    hosts.join(hosts.place_from_flags(flags.coordinator, flags.hosts, flags.host_index), flags.start_timeout)
    memory.reuse_freed_memory()
    from jbert.runs.fit import fit
    from jbert.runs.stored_config import stored_config
    from jbert.training.workdir import Workdir

    with hosts.ending_together():
        given = given or stored_config(Workdir(workdir), flags.overrides)
    result = fit(given, workdir)
    if hosts.is_first():
        _print_result(result, workdir)


def _print_result(result: Result, workdir: Path) -> None:
    from jbert.inference.showcase import showcase

    run, key = result.run, f"eval/{result.run.dataset.metric}"
    if scored := [line for line in result.lines if line.get(key) is not None]:
        best = max(scored, key=lambda line: line[key])
        print(f"\nThe best checkpoint is of step {best['step']:,}. Held out: {run.task.format_metrics(best)}")
    elif result.lines:
        last = result.lines[-1]
        print(f"\nAfter {last['step']:,} steps, on held-out text: {run.task.format_metrics(last)}\n")
    if average := result.average:
        verdict = "is the model" if average.is_best else "is no better"
        metrics = run.task.format_metrics(average.metrics)
        print(f"The mean of the last {len(average.steps)} checkpoints {verdict}: {metrics}")
    for text, answer in showcase(run.task, result.params, run.dataset.held_out_text):
        print(f"  {text}\n    {answer}")

    def quoted(path: object) -> str:
        return shlex.quote(str(path))

    jbert = f"{quoted(sys.executable)} -m jbert"
    hints = {
        "See the loss curve": quoted(workdir / "loss.png"),
        "Export to Transformers": f"{jbert} export --model={quoted(workdir)} --output={quoted(workdir / 'export')}",
    }
    if run.dataset.metric:
        hints["Score it"] = f"{jbert} evaluate --model={quoted(workdir)} --data=FILE"
    for purpose, command in run.task.usage(quoted(workdir), run.config, run.dataset.inputs).items():
        hints[purpose] = f"{jbert} {command}"
    for name in run.config.tasks:
        hints[f"Take the task `{name}` by this name"] = quoted(f"{workdir}@{name}")
    if run.config.data.train == (PYTHON_DOCS,) and "mlm" in run.task.network.head_names:
        hints["Train on your own text"] = (
            f"{jbert} train --config=fast_tiny --workdir=runs/mine --config.data.train=YOUR_FOLDER "
            "--config.vocab.size=8000 --config.train.steps=5000"
        )
    print("\nWhat to try next:")
    for purpose, hint in hints.items():
        print(f"  {purpose}:\n    {hint}")
