"""Pre-train a model. The same command resumes it."""

from __future__ import annotations

import argparse
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from jbert.config.loading import read_config
from jbert.data.source_file import PYTHON_DOCS
from jbert.files import local_path

if TYPE_CHECKING:
    from jbert.api.fit import Result

_OVERRIDE = "--config."


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, metavar="FILE_OR_NAME", help="a file, or tiny, base or large")
    parser.add_argument("--workdir", metavar="DIR", help="where the run is kept; default: runs/CONFIG_NAME")
    parser.epilog = "Override any config key with --config.KEY=VALUE, as in --config.data.train=corpus/."


def take_overrides(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Separate `--config.KEY=VALUE`, `--config.KEY VALUE` and a bare `--config.KEY`, which means true."""
    others, overrides, remaining = [], {}, list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith(_OVERRIDE):
            others.append(argument)
            continue
        key, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
        if not equals:
            value = remaining.pop(0) if remaining and not remaining[0].startswith("--") else "true"
        overrides[key] = value
    return others, overrides


def run(flags: argparse.Namespace) -> None:
    from jbert.api.corpora import find_inputs

    config = read_config(flags.config, flags.overrides)
    workdir = local_path(flags.workdir or f"runs/{Path(flags.config).stem}", "--workdir")
    inputs = find_inputs(config)

    from jbert.api.fit import fit  # only now, so that a mistake above does not wait for JAX to load

    _print_result(fit(config, inputs, workdir), workdir)


def _print_result(result: Result, workdir: Path) -> None:
    from jbert.api.narration import held_out_figures
    from jbert.api.showcase import fill_some_masks

    if result.lines:
        print(f"\nAfter {result.lines[-1]['step']:,} steps, on held-out text: {held_out_figures(result.lines[-1])}\n")
    for text, answer, guesses in fill_some_masks(result.run, result.state.params):
        print(f"  {text}\n    {', '.join(f'{word} {odds:.0%}' for word, odds in guesses)}  (it was: {answer})")

    def quoted(path: object) -> str:
        return shlex.quote(str(path))

    jbert = f"{quoted(sys.executable)} -m jbert"
    hints = {
        "See the loss curve": quoted(workdir / "loss.png"),
        "Export to Transformers": f"{jbert} export --model={quoted(workdir)} --output={quoted(workdir / 'export')}",
    }
    if result.run.config.data.train == (PYTHON_DOCS,):
        hints["Train on your own text"] = (
            f"{jbert} train --config=tiny --workdir=runs/mine --config.data.train=YOUR_FOLDER "
            "--config.vocab.size=8000 --config.train.steps=5000"
        )
    print("\nWhat to try next:")
    for purpose, hint in hints.items():
        print(f"  {purpose}:\n    {hint}")
