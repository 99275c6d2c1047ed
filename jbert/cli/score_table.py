"""What `jbert score` prints for people."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from jbert.progress import grid, table

Report = Mapping[str, Any]

_CORRELATIONS = ("pearson", "spearman", "kendall")
_ONLY_IN_JSON = ("_precision", "_recall")  # ROUGE's, which would make nine rows for each system


def as_text(reports: Sequence[Report], score_names: Mapping[str, Sequence[str]]) -> str:
    """Return a row for each of a metric's `score_names` and each system, then any layers, then the settings."""
    short = _short_names([report["system"] for report in reports])
    rows = [
        (_label(metric, name), short[report["system"]] if len(short) > 1 else "", _cells(report, name))
        for metric, names in score_names.items()
        for name in names
        for report in reports
        if report["metric"] == metric and not name.endswith(_ONLY_IN_JSON)
    ]
    headings = list(rows[-1][2])  # the first system has no p
    labels = table([(label, system) for label, system, _ in rows]).split("\n")
    body = [[label, *(row[2].get(name, "") for name in headings)] for label, row in zip(labels, rows, strict=True)]
    parts = [grid([[f"{reports[0]['segments']:,} segment(s)", *headings], *body])]
    parts += [
        f"bertscore f1 of {short[report['system']]}\n{_layers(report)}" for report in reports if "layers" in report
    ]
    notes = {report["metric"]: _settings(report["settings"]) for report in reports}
    if "p" in headings:
        notes["p"] = f"paired test against {short[reports[0]['system']]}, with {reports[0]['resamples']:,} random swaps"
    return "\n\n".join([*parts, table(list(notes.items()))])


def _short_names(paths: Sequence[str]) -> dict[str, str]:
    """Map each path to its name without the folder that all share."""
    folder = os.path.dirname(paths[0])
    while folder.strip("/") and not all(path.startswith(f"{folder}/") for path in paths):
        folder = os.path.dirname(folder)
    return {path: path.removeprefix(f"{folder}/") for path in paths}


def _label(metric: str, name: str) -> str:
    return f"{metric} {name}" if name in ("precision", "recall", "f1") else name


def _cells(report: Report, name: str) -> dict[str, str]:
    cells = {"score": f"{report[name]:.4f}"}
    if "intervals" in report:
        cells["95% interval"] = "{:.4f} to {:.4f}".format(*report["intervals"][name])
    if "p_values" in report:
        cells["p"] = f"{report['p_values'][name]:.3f}"
    if "correlations" in report:
        cells |= {kind: f"{report['correlations'][name][kind]:.3f}" for kind in _CORRELATIONS}
    return cells


def _layers(report: Report) -> str:
    rows = [[str(layer["layer"]), *_cells(layer, "f1").values()] for layer in report["layers"]]
    return grid([["layer", "score", *_CORRELATIONS], *rows])


def _settings(settings: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, dict):
            return ",".join(f"{score:.4f}" for score in value.values())
        if isinstance(value, bool | None):
            return "yes" if value else "no"
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)

    named = (f"{name}:{text(value)}" for name, value in settings.items() if name != "metric")
    return settings.get("signature") or "|".join(named)
