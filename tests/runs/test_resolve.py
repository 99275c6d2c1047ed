"""A config is resolved once, into what will run."""

import json
import shutil
from pathlib import Path

import pytest

from jbert.cli.flags import take_overrides
from jbert.config.loading import read_config_file
from jbert.datasets.labelled import default_rate
from jbert.datasets.stand_in import StandInData
from jbert.runs.devices import Devices
from jbert.runs.resolve import resolve
from jbert.training.migrate import migrate
from jbert.training.stages import Stage
from jbert.training.workdir import Workdir
from tests.support.helpers import refusal
from tests.support.published import publish
from tests.test_formats import FORMATS, flags_of
from tests.test_stored_tasks import RUNS, STORED


def resolved(name, **overrides):
    given = read_config_file(name, {key.replace("__", "."): value for key, value in overrides.items()})
    return resolve(given, Devices((), 0), find_data=StandInData)


def test_large_is_mlm_in_two_stages():
    run = resolved("large")
    assert run.config.task == "mlm"
    assert run.stages == [Stage(0, 900_000, 128, 256), Stage(900_000, 1_000_000, 512, 256)]


def test_the_run_stores_its_task(finished_run):
    assert json.loads((finished_run[0] / "run.json").read_text())["config"]["pretrain"]["task"] == "mlm"


@pytest.mark.parametrize("task", RUNS)
def test_a_run_from_before_tasks_were_named_gets_the_one_that_it_trained(task):
    config = migrate(json.loads((STORED / task / "run.json").read_text()))["config"]
    assert (config["finetune"]["task"] or config["pretrain"]["task"]) == task


def test_a_named_task_does_not_follow_the_models_keys(tmp_path):
    flags = [
        "--config=tiny",
        "--config.pretrain.task=lm",
    ]
    assert "pre-trains a decoder, and its `model` keys describe an encoder" in refusal("train", *flags)
    assert list(tmp_path.iterdir()) == []


def test_keys_that_follow_the_size_follow_that_of_the_loaded_model(tmp_path):
    publish(tmp_path, hidden_size=64, num_hidden_layers=2, max_position_embeddings=128)
    assert resolved("fast").config.optimizer.learning_rate == 0.0012
    config = resolved("fast", init=str(tmp_path)).config
    assert (config.optimizer.learning_rate, config.train.seq_len, config.train.long_seq_len) == (0.013, 32, 128)


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("tiny", 3e-4),
        ("base", 3e-5),
        ("large", 2e-5),
        ("mini/gpt2", 3e-4),
        ("gpt2", 3e-5),
        ("laptop", 1e-3),
        ("mini/modernbert", 1e-3),
        ("fast", 5e-5),
    ],
)
def test_only_a_pre_norm_encoder_is_fine_tuned_at_the_higher_rate(name, rate):
    assert default_rate(read_config_file(name, {}).config.model) == rate


def test_a_fine_tuning_run_keeps_the_rate_that_it_began_with(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMATS / "2-finetuning", tmp_path / "stored"))
    _, overrides = take_overrides([flag for flag in flags_of(Path()) if "learning_rate" not in flag])
    run = resolve(read_config_file("finetune/pos", overrides), Devices((), 0), Workdir(Path("run")))
    assert run.config.optimizer.learning_rate == 0.05 != default_rate(run.config.model)
