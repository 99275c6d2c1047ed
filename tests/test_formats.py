"""What each released format stored must still open, resume and export. Never regenerate these folders."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import pytest
import transformers

from jbert.cli.flags import take_overrides
from jbert.config.convert import as_flat, to_config
from jbert.config.loading import GivenConfig, read_config_file
from jbert.nn import attention
from jbert.nn.dropout import dropout
from jbert.runs.resolve import with_task
from jbert.runs.stored_config import stored_config, with_stored_values
from jbert.storage.files import read_json, write_json
from jbert.training.migrate import migrate
from jbert.training.records import read_metrics
from jbert.training.same_run import FREE_TO_CHANGE
from jbert.training.schedule import run_schedule
from jbert.training.step import Trainer
from jbert.training.workdir import Workdir
from jbert.version import READING, VERSION
from tests.support.helpers import change_shipped, jbert, refusal, succeeds
from tests.support.workdirs import unfinished_copy

FORMATS = Path(__file__).parent / "formats"


def flags_of(stored):
    return (stored / "flags.txt").read_text().split() if (stored / "flags.txt").exists() else ["--config=config.py"]


@pytest.mark.parametrize(
    "stored",
    [FORMATS / name for name in ("1", "2", "2-electra", "2-finetuning", "2-fork", "2-pretraining")],
    ids=lambda path: path.name,
)
@pytest.mark.slow
def test_a_stored_run_resumes_as_it_would_have_and_exports(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "stored"))
    # These runs' losses were recorded with a hash for each attention weight. All else must be as it was then.
    monkeypatch.setattr(attention, "drop_weights", lambda weights, rate, key, *_: dropout(weights, rate, key))
    monkeypatch.setattr(Trainer, "_micro_batch_key", lambda _, key, index: jax.random.split(key)[index])  # likewise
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
        assert stored_config(Workdir(Path("run")), {}).config == stored
    else:
        (config_flag,), overrides = take_overrides(flags)
        file = read_config_file(config_flag.removeprefix("--config="), overrides)
        assert file.config.seed == 7
        assert with_stored_values(file, Workdir(Path("run"))).config.seed == stored.seed == 0


def test_a_model_from_an_earlier_release_keeps_its_columns_and_ids(tmp_path, monkeypatch):
    """It was trained on `text` alone beside a `query`, on a test split too, and with accents stripped."""
    monkeypatch.chdir(shutil.copytree(FORMATS / "2-earlier-reading", tmp_path / "stored"))
    expected = [json.loads(line)["probability"] for line in Path("predicted.jsonl").read_text().splitlines()]
    assert jbert("export", "--model=run", "--output=export").status == 0
    for number, model in enumerate(["run", "export"]):
        assert jbert("predict", f"--model={model}", "--input=data/test/a.csv", f"--output={number}.jsonl").status == 0
        found = [json.loads(line)["probability"] for line in Path(f"{number}.jsonl").read_text().splitlines()]
        assert found == pytest.approx(expected, abs=1e-5)


def test_a_run_whose_files_now_read_otherwise_goes_on_and_says_so_once(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMATS / "2-earlier-reading", tmp_path / "stored"))
    command = ["train", *flags_of(Path()), "--workdir=run"]
    said = succeeds(*command).err
    assert all(words in said for words in ("resuming from step 2", "gave other examples", "may have been trained on"))
    assert read_json(Path("run/run.json"))["jbert"] == VERSION
    assert "gave other examples" not in succeeds(*command).err
    table = next(Path("data/train").iterdir())
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:-1]))
    assert "holds a different run" in refusal(*command)


def test_an_earlier_run_goes_on_from_its_own_store_while_the_cache_has_it(
    small_flags, finished_run, corpus_file, tmp_path
):
    """Other text in the files stands for another reading of them."""
    workdir, other = unfinished_copy(finished_run[0], tmp_path / "run"), tmp_path / "other.txt"
    other.write_text(corpus_file.read_text().replace("cat", "dog"))
    command = ["train", *small_flags, f"--config.data.train={other}", f"--workdir={workdir}"]
    assert "holds a different run" in refusal(*command)
    record = read_json(workdir / "run.json") | {"reading": READING - 1}
    write_json(workdir / "run.json", record)
    assert "holds a different run" in refusal(*command)  # as it is another path
    record["config"]["data"]["train"] = [str(other)]
    write_json(workdir / "run.json", record)
    assert "gave other examples" not in succeeds(*command).err
    assert read_metrics(workdir)[-1]["loss"] == read_metrics(finished_run[0])[-1]["loss"]


def test_migration_keeps_the_order_of_rows_and_the_rate_of_a_schedule_that_is_now_refused():
    record = read_json(FORMATS / "2-pretraining" / "run" / "run.json")
    record["config"]["data"]["version"] = 2
    record["config"]["optimizer"] |= {"warmup_fraction": 0.25, "steady_fraction": 0.9}
    migrated = migrate(record)
    config = to_config(migrated["config"])
    assert (config.data.order, migrated["reading"], migrate(migrated)) == ("random", 2, migrated)
    schedule = run_schedule(config.with_values({"train.steps": 100}))
    assert [float(schedule(step)) for step in (24, 60, 99)] == pytest.approx([config.optimizer.learning_rate] * 3)


def test_a_config_made_in_python_resumes_a_run_of_the_earlier_recipe(caplog):
    workdir = Workdir(FORMATS / "2-electra" / "run")
    (config_flag,), overrides = take_overrides(flags_of(FORMATS / "2-electra"))
    config = read_config_file(config_flag.removeprefix("--config="), overrides).config
    assert (
        config.pretrain.split_rate,
        with_stored_values(GivenConfig(config), workdir).config.pretrain.split_rate,
    ) == (0.9, 0)
    assert "pretrain.split_rate: 0.0 in this run, 0.9 now" in caplog.text


@pytest.mark.parametrize("name", ["fast", "fast_tiny"])
@pytest.mark.parametrize(
    "own", [{}, {"model.hidden": 384, "model.layers": 6, "optimizer.learning_rate": 0.005, "train.batch_size": 4_096}]
)
def test_a_run_of_the_fast_recipe_from_before_its_rules_keeps_its_values(name, own, tmp_path):
    stored = to_config(read_json(FORMATS / "unrecorded_configs.json")[name] | own)
    stored = with_task(stored, stored.model)
    run = shutil.copytree(FORMATS / "2-pretraining" / "run", tmp_path / "run")
    record = {key: value for key, value in read_json(run / "run.json").items() if key != "shipped_configs"}
    write_json(run / "run.json", record | {"config": dataclasses.asdict(stored)})
    file, workdir = read_config_file(name, own), Workdir(run)
    assert file.config.model.windows != stored.model.windows
    for given in (file, GivenConfig(file.config)):
        config = with_stored_values(given, workdir).config
        found, expected = as_flat(with_task(config, config.model)), as_flat(workdir.config())
        assert {key for key in expected if found[key] != expected[key]} <= set(FREE_TO_CHANGE)


@pytest.mark.parametrize("name", ["fast", "laptop", "fast_tiny"])
def test_a_run_of_the_released_fast_recipe_keeps_its_values_and_the_changelog_s_keys_give_them(name, tmp_path):
    shipped = {name: read_json(FORMATS / "recorded_configs.json")[name]}
    record = read_json(FORMATS / "2-pretraining" / "run" / "run.json")
    released = to_config(migrate(record | {"shipped_configs": shipped})["shipped_configs"][name])
    run = shutil.copytree(FORMATS / "2-pretraining" / "run", tmp_path / "run")
    write_json(run / "run.json", record | {"config": dataclasses.asdict(released), "shipped_configs": shipped})
    assert with_stored_values(read_config_file(name, {}), Workdir(run)).config == Workdir(run).config()
    keys = {"pretrain.repeat_weight": 0, "pretrain.mask_rate": 0.3, "model.windows": "by_size"}
    assert read_config_file(name, keys | {"optimizer.spike_factor": None}).config == released
