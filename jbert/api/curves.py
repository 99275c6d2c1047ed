"""`jbert.plot`: several runs' curves in one picture."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from jbert.errors import UserError
from jbert.storage.files import checkpoint_named
from jbert.training.records import Line, read_metrics
from jbert.training.workdir import Workdir

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Run = str | os.PathLike[str]


def plot(runs: Run | Iterable[Run] | Mapping[str, Run], keys: str | Iterable[str] | None = None) -> "Figure":
    """Draw several runs' curves together, and return the Matplotlib figure.

    It has a panel for each of `keys` in metrics.jsonl: by default the loss, and a held-out metric that all runs have.
    """
    from jbert.pictures import Picture

    if not isinstance(runs, Mapping):
        runs = {os.fspath(run): run for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)}
    if not runs:
        raise UserError("There are no runs to plot. Pass their work directories.")
    lines = {str(label): _lines(os.fspath(run)) for label, run in runs.items()}
    known = [dict.fromkeys(key for line in logged for key in line if key != "step") for logged in lines.values()]
    if keys is None:
        shared = [key for key in _main_keys(runs.values(), known[0]) if all(key in run_keys for run_keys in known)]
        keys = ["loss", *shared[:1]]
    keys = [keys] if isinstance(keys, str) else list(keys)
    for label, run_keys in zip(lines, known, strict=True):
        if missing := [key for key in keys if key not in run_keys]:
            raise UserError(f"{label} has logged no `{missing[0]}`. Choose from: {', '.join(run_keys)}.")

    figure = Picture(figsize=(1 + 4.5 * len(keys), 3.8), layout="constrained")
    for key, axes in zip(keys, figure.subplots(1, len(keys), squeeze=False)[0], strict=True):
        for logged in lines.values():
            points = [(line["step"], line[key]) for line in logged if line.get(key) is not None]
            axes.plot(*zip(*points, strict=True) if points else ([], []), marker="." if len(points) < 50 else "")
        axes.set_xlabel("step")
        axes.set_ylabel(key, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    for text in figure.axes[0].legend(figure.axes[0].lines, list(lines), frameon=False).get_texts():
        text.set_parse_math(False)
    return figure


def _lines(name: str) -> list[Line]:
    path, step, _ = checkpoint_named(name)
    if not (lines := [line for line in read_metrics(path) if step is None or line["step"] <= step]):
        raise UserError(f"{name} has no metrics.jsonl with any lines. Pass the work directory of a run that has begun.")
    return lines


def _main_keys(runs: Iterable[Run], logged: Iterable[str]) -> list[str]:
    """Return the metrics that pick the runs' best checkpoints, followed by the held-out losses."""
    metrics = [Workdir(checkpoint_named(os.fspath(run))[0]).config().finetune.metric for run in runs]
    losses = [key for key in logged if key.startswith("eval/") and key.endswith("_loss") and "unigram" not in key]
    return [*(f"eval/{metric}" for metric in metrics if metric), *losses]
