"""What each released format stored must still open, resume and export. Never regenerate these folders."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import transformers

from jbert.cli.flags import take_overrides
from jbert.config.convert import to_config
from jbert.config.loading import read_config_file
from jbert.nn import attention
from jbert.nn.dropout import dropout
from jbert.runs import stored_config
from jbert.runs.stored_config import config_for, config_from_values
from jbert.storage.files import read_json, write_json
from jbert.training.records import read_metrics
from jbert.training.workdir import Workdir
from tests.helpers import change_shipped, jbert

FORMATS = Path(__file__).parent / "formats"


def flags_of(stored):
    return (stored / "flags.txt").read_text().split() if (stored / "flags.txt").exists() else ["--config=config.py"]


@pytest.mark.parametrize("stored", sorted(run.parent for run in FORMATS.glob("*/run")), ids=lambda path: path.name)
def test_a_stored_run_resumes_as_it_would_have_and_exports(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "stored"))
    # These runs' losses were recorded with a hash for each attention weight. All else must be as it was then.
    monkeypatch.setattr(attention, "drop_weights", lambda weights, rate, key, *_: dropout(weights, rate, key))
    recorded = read_metrics(Path("run"))  # up to step 4, and the checkpoint is of step 2
    outcome = jbert("train", *flags_of(stored), "--workdir=run")
    assert "resuming from step 2" in outcome.err
    for name in ("loss", "eval/mlm_loss" if "mlm_loss" in recorded[-1] else "eval/accuracy"):
        assert read_metrics(Path("run"))[-1][name] == pytest.approx(recorded[-1][name], abs=1e-4)
    assert jbert("export", "--model=run", "--output=hf", "--step=2").status == 0
    assert jbert("export", f"--model={stored / 'run'}", "--output=untouched").status == 0
    assert Path("untouched/model.safetensors").read_bytes() == Path("hf/model.safetensors").read_bytes()
    assert transformers.AutoModel.from_pretrained("hf").config.hidden_size == 8


@pytest.mark.parametrize("name", ["2-pretraining", "2-finetuning", "2-electra"])
@pytest.mark.parametrize("how", ["without a config", "after its config has changed"])
def test_a_stored_run_outlives_its_config(name, how, tmp_path, monkeypatch, shipped_folder):
    monkeypatch.chdir(shutil.copytree(FORMATS / name, tmp_path / "stored"))
    stored, flags = Workdir(Path("run")).config(), flags_of(FORMATS / name)
    change_shipped(shipped_folder, flags[0].removeprefix("--config="), "config.seed = 7")
    if how == "without a config":
        assert config_for(Path("run"), None, {})[0] == stored
    else:
        (config_flag,), overrides = take_overrides(flags)
        file = read_config_file(config_flag.removeprefix("--config="), overrides)
        assert file.config.seed == 7
        assert config_for(Path("run"), file, overrides)[0].seed == stored.seed == 0


def test_a_model_from_an_earlier_release_keeps_its_columns_and_ids(tmp_path, monkeypatch):
    """It was trained on `text` alone beside a `query`, on a test split too, and with accents stripped."""
    monkeypatch.chdir(shutil.copytree(FORMATS / "2-earlier-reading", tmp_path / "stored"))
    expected = [json.loads(line)["probability"] for line in Path("predicted.jsonl").read_text().splitlines()]
    assert jbert("export", "--model=run", "--output=export").status == 0
    for number, model in enumerate(["run", "export"]):
        assert jbert("predict", f"--model={model}", "--input=data/test/a.csv", f"--output={number}.jsonl").status == 0
        found = [json.loads(line)["probability"] for line in Path(f"{number}.jsonl").read_text().splitlines()]
        assert found == pytest.approx(expected, abs=1e-5)
    assert "would read other examples" in jbert("train", "--workdir=run").err


def test_a_config_made_in_python_resumes_a_run_of_the_earlier_recipe(caplog):
    workdir = Workdir(FORMATS / "2-electra" / "run")
    (config_flag,), overrides = take_overrides(flags_of(FORMATS / "2-electra"))
    config = read_config_file(config_flag.removeprefix("--config="), overrides).config
    assert (config.pretrain.split_rate, config_from_values(config, workdir).pretrain.split_rate) == (0.9, 0)
    assert "pretrain.split_rate: 0.0 in this run, 0.9 now" in caplog.text


@pytest.mark.parametrize("name", ["fast", "fast_tiny"])
@pytest.mark.parametrize(
    "own", [{}, {"model.hidden": 384, "model.layers": 6, "optimizer.learning_rate": 0.005, "train.batch_size": 4_096}]
)
def test_a_run_of_the_fast_recipe_from_before_its_rules_keeps_its_values(name, own, tmp_path):
    earlier = read_json(Path(stored_config.__file__).with_name("unrecorded_configs.json"))[name]
    stored = to_config(earlier | own | {"data.version": 1})
    run = shutil.copytree(FORMATS / "2-pretraining" / "run", tmp_path / "run")
    record = {key: value for key, value in read_json(run / "run.json").items() if key != "shipped_configs"}
    write_json(run / "run.json", record | {"config": dataclasses.asdict(stored)})
    file, workdir = read_config_file(name, own), Workdir(run)
    assert file.config.model.windows != stored.model.windows
    for config in (config_for(run, file, own)[0], config_from_values(file.config, workdir)):
        assert stored_config.with_data_version(config, workdir) == stored
