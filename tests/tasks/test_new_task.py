"""The table of tasks."""

import ast
import json
from pathlib import Path

import pandas as pd
import pytest

import jbert
from jbert.config import FinetuneConfig, PretrainConfig
from jbert.tasks import TASKS
from jbert.tasks.mlm import Mlm
from jbert.training.records import read_metrics
from tests.support.experiments import ROWS, task_from_the_manual
from tests.support.helpers import flags, refusal, succeeds
from tests.support.models import MODEL, setup_of
from tests.support.workdirs import assert_same_run, unfinished_copy
from tests.tasks.shuffled_tokens import ShuffledTokens


@pytest.mark.slow
def test_a_new_objective_is_one_file_and_one_line_in_the_table(small_flags, tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "shuffled", ShuffledTokens)
    command, run = ["train", *small_flags, "--config.pretrain.task=shuffled"], tmp_path / "run"
    succeeds(*command, "--check", f"--workdir={run}")
    assert "no use for pretrain.whole_word" in refusal(*command, "--config.pretrain.whole_word=1", f"--workdir={run}")
    assert "shuffled-token detection" in succeeds(*command, f"--workdir={run}").err
    first, *_, last = read_metrics(run)
    assert last["eval/moved_loss"] < first["eval/moved_loss"] - 0.05
    succeeds("train", f"--workdir={unfinished_copy(run, tmp_path / 'resumed')}")
    assert_same_run(tmp_path / "resumed", run)
    succeeds("export", f"--model={run}", f"--output={tmp_path / 'export'}")
    assert jbert.load(tmp_path / "export").embed("The cat.").shape == (16,)


def test_only_the_table_compares_a_task_with_a_name():
    package, comparisons = Path(jbert.__file__).parent, []
    for path in set(package.rglob("*.py")) - {package / "tasks" / "table.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare) and "task" in ast.unparse(node) and "head_names" not in ast.unparse(node):
                names = {constant.value for constant in ast.walk(node) if isinstance(constant, ast.Constant)}
                comparisons += [f"{path.name}: {ast.unparse(node)}"] if names & TASKS.keys() else []
    assert comparisons == []


@pytest.mark.slow
def test_with_a_line_in_the_table_a_task_works_in_the_commands(encoder, tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "ordinal", task_from_the_manual())
    (data := tmp_path / "data.csv").write_text(pd.DataFrame(ROWS).to_csv())
    settings = {"finetune.task": "ordinal", "init": encoder, "data.train": data, "data.eval": data}
    settings |= {"train.steps": 60, "train.seq_len": 32, "optimizer.learning_rate": 0.01, "data.keep_overlap": True}
    succeeds("train", "--config=finetune/classify", *flags(settings), f"--workdir={tmp_path / 'run'}")
    model = f"--model={tmp_path / 'run'}"
    scores = json.loads(succeeds("evaluate", model, f"--data={data}", "--json").out)
    assert (scores["accuracy"], scores["intervals"]["closeness"]) == (1, [1, 1])
    succeeds("predict", model, f"--input={data}", f"--output={tmp_path / 'out.csv'}")
    assert list(pd.read_csv(tmp_path / "out.csv")["stars"]) == [row["stars"] for row in ROWS]


def test_a_task_sees_only_its_own_keys():
    finetune = FinetuneConfig(task="span", labels=("a", "b"), no_answer=True)
    span = TASKS["span"](finetune, setup_of(MODEL)).config
    assert (span.no_answer, hasattr(span, "labels")) == (True, False)
    assert not hasattr(Mlm(PretrainConfig(temperature=3), setup_of(MODEL)).config, "temperature")


def test_an_unknown_task_is_refused_with_the_known_ones(tmp_path):
    flags = ["--config.finetune.task=mlm", "--config.init=x", "--config.data.train=x", f"--workdir={tmp_path}"]
    assert "Choose from: classify, choice, span, tag" in refusal("train", "--config=finetune/classify", *flags)
