"""Every task's stored run and loss curve, which hold a change of the code to what it did before.

`formats/2-tasks/` has each task's flags and data, and the store and finished runs that jbert 0.1.0 made with them.
Never make those again. If a change is meant to alter the losses, `python -m tests.test_stored_tasks` records new ones.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import pytest

import tests.conftest  # noqa: F401, for its devices and flags when this file is run by itself
from jbert import load
from jbert.storage.files import cache_folder
from jbert.tasks import TASKS
from jbert.training.records import read_metrics
from tests.support.helpers import succeeds

STORED, CURVES = Path(__file__).parent / "formats" / "2-tasks", Path(__file__).with_name("loss_curves.json")
FLAGS = {task: flags.split() for task, flags in json.loads((STORED / "flags.json").read_text()).items()}
RUNS = [task for task in FLAGS if (STORED / task).is_dir()]


def losses(workdir):
    lines = read_metrics(Path(workdir))
    return {f"{name} at {line['step']}": line[name] for line in lines for name in line if name.endswith("loss")}


def loss_curve(task):
    """With attention dropout, which the stored runs lack because its masks have changed since."""
    succeeds("train", *FLAGS[task], "--config.model.attention_dropout=0.1", f"--workdir=curves/{task}")
    return losses(f"curves/{task}")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def test_every_task_has_a_curve():
    assert json.loads(CURVES.read_text()).keys() == FLAGS.keys() == TASKS.keys()
    assert len(RUNS) == 7


@pytest.mark.slow
@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("task", FLAGS)
def test_the_loss_curve_is_the_stored_one(task):
    assert loss_curve(task) == pytest.approx(json.loads(CURVES.read_text())[task], rel=1e-5, abs=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("task", RUNS)
def test_a_stored_run_loads_exports_and_resumes_from_halfway_as_it_went_on_then(task):
    model, recorded = f"{task}@topic" if task == "multitask" else task, losses(task)
    assert load(model).module.architecture.hidden == 8
    succeeds("export", f"--model={model}", "--output=export")
    shutil.rmtree(f"{task}/checkpoints/4")
    if Path(f"{task}-store").is_dir():  # as the run left it in the cache; its text has no line breaks
        shutil.copytree(f"{task}-store", cache_folder() / "stores" / task, dirs_exist_ok=True)
    assert "resuming from step 2" in succeeds("train", *FLAGS[task], f"--workdir={task}").err
    assert losses(task) == pytest.approx(recorded, rel=1e-5, abs=1e-5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(shutil.copytree(STORED, Path(scratch, "stored"))):
        CURVES.write_text(json.dumps({task: loss_curve(task) for task in FLAGS}, indent=1) + "\n")
