"""The four fine-tuning tasks by which recipes are chosen: single texts, pairs, tagging and retrieval.

Each task has three sets. Its `train` and `choosing` rows are both from the published training set, and every choice is
made on the `choosing` rows. The `reported` rows are from the published dev set, and are scored once all is chosen.
"""

import gzip
import json
import random
import re
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jbert
from benchmarks.common import kept
from jbert.runs.seeds import Variant, best_scores, train

Row = dict[str, Any]
Sets = tuple[list[Row], list[Row], list[Row]]
SET_NAMES = ("train", "choosing", "reported")


def _table(path: Path) -> list[dict[str, str]]:
    header, *lines = (line.split("\t") for line in path.read_text("utf-8-sig").splitlines())
    return [dict(zip(header, line, strict=False)) for line in lines]


def _shuffled(rows: list[Row]) -> list[Row]:
    return random.Random(0).sample(rows, len(rows))


def _sst2(data: Path) -> Sets:
    """SST-2 trains on phrases of its sentences too. Only the sentences are taken, so that no two sets share any."""
    phrases, reported = (_table(data / "glue" / "SST-2" / name) for name in ("train.tsv", "dev.tsv"))
    sentences, text = [], ""
    for row in sorted(phrases, key=lambda row: -len(row["sentence"])):
        if len(row["sentence"].split()) >= 8 and row["sentence"] not in text:
            sentences.append(row)
            text += row["sentence"] + "\n"
    rows = _shuffled(sentences)
    return rows[:3_000], rows[3_000:5_000], reported


def _stsb(data: Path) -> Sets:
    pairs, reported = (
        [{key: row[key] for key in ("sentence1", "sentence2", "score")} for row in _table(data / "glue/STS-B" / name)]
        for name in ("train.tsv", "dev.tsv")
    )
    rows = _shuffled(pairs)
    return rows[1_500:], rows[:1_500], reported


def _conll(data: Path) -> Sets:
    def sentences(name: str) -> list[Row]:
        blocks = (data / "conll2003" / name).read_text().strip().split("\n\n")
        tables = [[line.split() for line in block.splitlines()] for block in blocks if "-DOCSTART-" not in block]
        return [{"tokens": [line[0] for line in table], "tags": [line[-1] for line in table]} for table in tables]

    rows = sentences("eng.train")
    return rows[:4_000], rows[-2_000:], sentences("eng.testa")  # in order, so that they are of other documents


def _squad(data: Path) -> Sets:
    """Each question is to find the sentence that holds its answer, among those of the set's other questions."""

    def pairs(name: str) -> list[Row]:
        rows = []
        for article in json.loads(gzip.decompress((data / "squad" / name).read_bytes()))["data"]:
            for paragraph in article["paragraphs"]:
                sentences = list(re.finditer(r"\S.*?(?:[.?!](?= [A-Z])|$)", paragraph["context"], re.DOTALL))
                for question in paragraph["qas"]:
                    found = next(match for match in sentences if match.end() > question["answers"][0]["answer_start"])
                    rows.append({"query": question["question"], "positive": found[0]})
        return rows

    rows = pairs("train-v1.1-subset.json.gz")  # in order, so that the two halves are of other articles
    first, second = _shuffled(rows[: len(rows) // 2]), _shuffled(rows[len(rows) // 2 :])
    return first[:2_000], second[:1_000], _shuffled(pairs("dev-v1.1.json.gz"))[:1_000]


class Task(NamedTuple):
    config: str
    metric: str
    sets: Callable[[Path], Sets]
    settings: Mapping[str, Any]


TASKS = {
    "SST-2": Task("finetune/sst2", "accuracy", _sst2, {"finetune.epochs": 2}),
    "STS-B": Task("finetune/stsb", "spearman", _stsb, {"finetune.epochs": 3}),
    "CoNLL": Task("finetune/tag", "f1", _conll, {"finetune.epochs": 3}),
    "SQuAD": Task("finetune/embed", "ndcg@10", _squad, {"finetune.epochs": 2, "train.seq_len": 96}),
}


def with_mean(scores: Mapping[str, float]) -> dict[str, float]:
    return {**scores, "mean": statistics.mean(scores.values())}


class Suite:
    """The tasks' sets, as files in a folder."""

    def __init__(self, data: Path, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        for name, task in TASKS.items():
            if not Path(self._file(name, SET_NAMES[-1])).exists():
                for set_name, rows in zip(SET_NAMES, task.sets(data), strict=True):
                    Path(self._file(name, set_name)).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def _file(self, task: str, set_name: str) -> str:
        return str(self._folder / f"{task}-{set_name}.jsonl")

    def scores(self, model: str, folder: Path, seed: int, rate: float) -> dict[str, float]:
        """Fine-tune the model on each task, and return the best epochs' scores on the choosing rows."""

        def score(name: str) -> float:
            task, workdir = TASKS[name], folder / name
            files = {"init": model, "data.train": self._file(name, "train"), "data.eval": self._file(name, "choosing")}
            variant = Variant.from_file(task.config, {**files, **task.settings, "optimizer.learning_rate": rate})
            return float(best_scores(train(variant, workdir, seed), workdir).values[task.metric])

        return with_mean({name: kept(folder / f"{name}.json", partial(score, name)) for name in TASKS})

    def reported_scores(self, folder: Path) -> dict[str, float]:
        """Return the scores, on the reported rows, of the models that `scores` left in this folder."""

        def score(name: str) -> float:
            return float(jbert.evaluate(folder / name, self._file(name, "reported"))[TASKS[name].metric])

        return with_mean({name: kept(folder / f"{name} reported.json", partial(score, name)) for name in TASKS})
