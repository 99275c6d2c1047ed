"""Fine-tune several models alike, and say whether they differ by more than their seeds do."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jbert.config import Config, FieldConfig
from jbert.config.convert import part_of
from jbert.config.loading import read_config
from jbert.errors import UserError
from jbert.evaluation.evaluate import Options, evaluate
from jbert.loading.sources import load_weights
from jbert.loading.weights import checksum
from jbert.runs.seeds import SeedRun, best_runs
from jbert.scoring.intervals import paired_difference
from jbert.storage.files import is_vacant, read_json, write_json

_RECORD = "comparison.json"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Runs over models, learning rates and seeds, in one work directory."""

    models: Sequence[str]
    config: str
    overrides: Mapping[str, str]
    workdir: Path

    def run(self, rates: Sequence[float], seeds: int, test: Sequence[str]) -> dict[str, Any]:
        """Return the report. With a `test` set, the held-out data only chooses the checkpoints and the rates."""
        config = read_config(self.config, {**self.overrides, "init": self.models[0]})
        if not config.finetune.task:
            raise UserError(f"{self.config} does not fine-tune. Pass a config such as finetune/classify.")
        if config.tasks and test:
            raise UserError("Several tasks have no one test set. Leave out --data, and evaluate each as RUN@TASK.")
        config.require_inputs()
        results: list[dict[str, Any]] = []
        for model, folder in zip(self.models, self._folders(), strict=True):
            runs = best_runs(self.config, {**self.overrides, "init": model}, folder, rates, seeds)
            scores = [_test_score(run, config, test) if test else run.score for run in runs]
            results.append({"model": model, "median": statistics.median(scores), "seeds": scores})
            results[-1] |= {"learning_rate": runs[0].learning_rate, "workdirs": [str(run.path) for run in runs]}
        for later in results[1:]:
            difference = paired_difference(results[0]["seeds"], later["seeds"])
            later |= {"difference": difference.mean, "interval": difference.interval, "p_value": difference.p_value}
        report = {"metric": runs[0].metric, "scored_on": ",".join(test) or None, "models": results}
        write_json(self.workdir / "results.json", report)
        return report

    def _folders(self) -> list[Path]:
        """Return each model's folder. The weights' checksum is recorded, as a name can come to mean others."""
        if not (record := self.workdir / _RECORD).is_file() and not is_vacant(self.workdir):
            raise UserError(f"{self.workdir} holds files, and is not a comparison's folder. Pass another --workdir.")
        known: list[list[str]] = read_json(record) if record.is_file() else []
        checksums = {model: checksum(load_weights(model).params) for model in self.models}
        numbers: list[int] = []
        for model in self.models:
            if any(name == model and recorded != checksums[model] for name, recorded in known):
                raise UserError(
                    f"{model} has other weights than when {self.workdir} compared it. "
                    "Name one checkpoint as MODEL@STEP, or pass another --workdir."
                )
            if not (
                free := [number for number, (name, _) in enumerate(known) if name == model and number not in numbers]
            ):
                known.append([model, checksums[model]])
            numbers.append(free[0] if free else len(known) - 1)
        self.workdir.mkdir(parents=True, exist_ok=True)
        write_json(record, known)
        return [self.workdir / f"model-{number + 1}" for number in numbers]


def _test_score(run: SeedRun, config: Config, test: Sequence[str]) -> float:
    fields = part_of(config.data, FieldConfig)
    return float(evaluate([load_weights(run.path)], test, None, lambda _: fields, Options()).report[run.metric])
