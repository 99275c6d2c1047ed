"""Fine-tune an encoder on GLUE over learning rates and seeds, and write the leaderboard's files."""

import dataclasses
import gc
import io
import logging
import statistics
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jbert.config import FieldConfig
from jbert.config.loading import read_config
from jbert.data.labelled import read_texts
from jbert.data.sources.find import find_files
from jbert.errors import UserError
from jbert.inference.ensemble import Ensemble
from jbert.loading.sources import load_weights
from jbert.runs.fit import fit
from jbert.storage.files import write_bytes, write_json
from jbert.tasks.base.labelled_data import default_rate
from jbert.training.records import read_metrics

log = logging.getLogger(__name__)


class GlueTask(NamedTuple):
    """Where one of GLUE's tasks lies, and what is reported of it."""

    folder: str
    columns: Mapping[str, str]  # the table's headings, and their keys in metrics.jsonl after "eval/"
    tests: Mapping[str, str]  # the leaderboard's files, and the unlabelled files that they answer
    numbered: bool = False  # whether the leaderboard wants a label's number


TASKS = {
    "mnli": GlueTask(
        "MNLI",
        {"MNLI-m": "accuracy", "MNLI-mm": "dev_mismatched/accuracy"},
        {"MNLI-m": "MNLI/test_matched.tsv", "MNLI-mm": "MNLI/test_mismatched.tsv", "AX": "diagnostic/diagnostic.tsv"},
    ),
    "qqp": GlueTask("QQP", {"QQP": "f1"}, {"QQP": "QQP/test.tsv"}, numbered=True),
    "qnli": GlueTask("QNLI", {"QNLI": "accuracy"}, {"QNLI": "QNLI/test.tsv"}),
    "sst2": GlueTask("SST-2", {"SST-2": "accuracy"}, {"SST-2": "SST-2/test.tsv"}, numbered=True),
    "cola": GlueTask("CoLA", {"CoLA": "matthews"}, {"CoLA": "CoLA/test.tsv"}, numbered=True),
    "stsb": GlueTask("STS-B", {"STS-B": "spearman"}, {"STS-B": "STS-B/test.tsv"}),
    "mrpc": GlueTask("MRPC", {"MRPC": "f1"}, {"MRPC": "MRPC/test.tsv"}, numbered=True),
    "rte": GlueTask("RTE", {"RTE": "accuracy"}, {"RTE": "RTE/test.tsv"}),
}
_COLUMNS = [column for task in TASKS.values() for column in task.columns]

# On the test sets, from Table 1 of Devlin et al., 2019.
PUBLISHED = {
    "BERT-base": dict(zip(_COLUMNS, (0.846, 0.834, 0.712, 0.905, 0.935, 0.521, 0.858, 0.889, 0.664), strict=True)),
    "BERT-large": dict(zip(_COLUMNS, (0.867, 0.859, 0.721, 0.927, 0.949, 0.605, 0.865, 0.893, 0.701), strict=True)),
}
_AROUND_DEFAULT = (2 / 3, 1, 5 / 3)  # which for BERT-base is 2e-5, 3e-5 and 5e-5
_HIGHEST_SIMILARITY = 5


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Runs over tasks, learning rates and seeds, in one work directory."""

    model: str
    data: Path
    workdir: Path
    overrides: Mapping[str, str]

    def run(self, names: Sequence[str], rates: Sequence[float], seeds: int) -> dict[str, Any]:
        names = self._present(names)
        if not rates:
            middle = default_rate(load_weights(self.model).network.architecture)
            rates = [float(f"{share * middle:.2g}") for share in _AROUND_DEFAULT]
        scores: dict[str, dict[str, Any]] = {}
        submission: dict[str, list[str]] = {}
        for name in names:
            runs = {rate: [self._train(name, rate, seed) for seed in range(seeds)] for rate in rates}
            first = next(iter(TASKS[name].columns))
            rate = max(rates, key=lambda rate: statistics.median(found[first] for _, found in runs[rate]))
            for column in TASKS[name].columns:
                if values := [found[column] for _, found in runs[rate] if column in found]:
                    scores[column] = {"median": statistics.median(values), "seeds": values, "learning_rate": rate}
            submission |= self._answers(name, max(runs[rate], key=lambda run: run[1][first])[0])
        report = {"scores": scores, "published": PUBLISHED, "submission": self._write(submission | self._wnli())}
        write_json(self.workdir / "results.json", report)
        return report

    def _present(self, names: Sequence[str]) -> list[str]:
        if unknown := set(names) - TASKS.keys():
            raise UserError(f"GLUE has no task {min(unknown)}. Choose from: {', '.join(TASKS)}.")
        present = [name for name in names or TASKS if (self.data / TASKS[name].folder / "train.tsv").is_file()]
        missing = ", ".join(f"{TASKS[name].folder}/train.tsv" for name in names or TASKS if name not in present)
        if not present or (names and missing):
            raise UserError(f"{self.data} has no {missing}. Pass the folder that holds GLUE's tasks as --data.")
        if missing:
            log.warning(f"Left out, as {self.data} does not have them: {missing}.")
        return present

    def _train(self, name: str, rate: float, seed: int) -> tuple[Path, dict[str, float]]:
        """The run's work directory, and its best checkpoint's metrics. A finished run is only checked and read."""
        path, task = self.workdir / name / f"rate-{rate:g}-seed-{seed}", TASKS[name]
        settings = {"init": self.model, "data.train": str(self.data / task.folder), "seed": seed}
        settings |= {"optimizer.learning_rate": rate, "finetune.metric": next(iter(task.columns.values()))}
        log.info(f"\n{task.folder}, learning rate {rate:g}, seed {seed}")
        fit(read_config(f"finetune/{name}", {"train.keep_checkpoints": 1, **self.overrides, **settings}), path)
        jax.clear_caches()  # or every run's compiled steps would stay in memory
        gc.collect()
        key = f"eval/{settings['finetune.metric']}"
        best = max((line for line in read_metrics(path) if key in line), key=lambda line: line[key])
        return path, {column: best[f"eval/{key}"] for column, key in task.columns.items() if f"eval/{key}" in best}

    def _answers(self, name: str, run: Path) -> dict[str, list[str]]:
        task, answers = TASKS[name], {}
        paths = {entry: self.data / file for entry, file in task.tests.items() if (self.data / file).is_file()}
        if not paths:
            return {}
        ensemble = Ensemble([str(run)])
        for entry, path in paths.items():
            examples = read_texts(find_files([str(path)]), FieldConfig(), labelled=False)
            answers[entry] = [
                f"{min(max(found['number'], 0), _HIGHEST_SIMILARITY):.3f}"
                if "number" in found
                else str(ensemble.task.config.labels.index(found["label"]) if task.numbered else found["label"])
                for _, found in ensemble.predict(examples)
            ]
        return answers

    def _wnli(self) -> dict[str, list[str]]:
        """The leaderboard wants WNLI too, on which BERT's authors, like most, answered with the commonest label."""
        train, test = (self.data / "WNLI" / f"{name}.tsv" for name in ("train", "test"))
        if not (train.is_file() and test.is_file()):
            return {}
        labels = Counter(str(each.label) for each in read_texts(find_files([str(train)]), FieldConfig(), True))
        return {
            "WNLI": [labels.most_common(1)[0][0] for _ in read_texts(find_files([str(test)]), FieldConfig(), False)]
        }

    def _write(self, submission: Mapping[str, list[str]]) -> list[str]:
        if not submission:
            return []
        content = io.BytesIO()
        (self.workdir / "submission").mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
            for entry, answers in submission.items():
                text = "index\tprediction\n" + "".join(f"{index}\t{answer}\n" for index, answer in enumerate(answers))
                archive.writestr(f"{entry}.tsv", text)
                write_bytes(self.workdir / "submission" / f"{entry}.tsv", text.encode())
        write_bytes(self.workdir / "submission.zip", content.getvalue())
        return [f"{entry}.tsv" for entry in submission]
