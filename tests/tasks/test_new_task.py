"""The table of tasks."""

import json

import pandas as pd
import pytest

from jbert.config import FinetuneConfig, PretrainConfig
from jbert.tasks import TASKS
from jbert.tasks.mlm import Mlm
from tests.support.experiments import ROWS, task_from_the_manual
from tests.support.helpers import flags, refusal, succeeds
from tests.support.models import MODEL, setup_of


@pytest.mark.slow
def test_with_a_line_in_the_table_a_task_works_in_the_commands(encoder, tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "ordinal", task_from_the_manual())
    (data := tmp_path / "data.csv").write_text(pd.DataFrame(ROWS).to_csv())
    settings = {"finetune.task": "ordinal", "init": encoder, "data.train": data, "data.eval": data}
    settings |= {"train.steps": 60, "train.seq_len": 32, "optimizer.learning_rate": 0.01}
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
