import json
import threading

import mlflow
import pytest

from jbert.config.convert import to_config
from jbert.training import trackers
from tests.support.helpers import refusal, succeeds
from tests.support.workdirs import assert_same_run, unfinished_copy

LINES = [{"step": 1, "loss": 2.0, "eval/ndcg@10": None}, {"step": 2, "loss": 1.0, "eval/ndcg@10": 0.5}]


def send(folder, lines, is_resumed=False, **keys):
    with trackers.tracking(to_config({"train": keys}), folder, is_resumed) as track:
        for line in lines:
            track(line)


def test_mlflow_gets_the_config_and_a_resumed_runs_lines_in_one_run(tmp_path, caplog):
    send(tmp_path, LINES[:1], mlflow=tmp_path.name)
    send(tmp_path, LINES[1:], is_resumed=True, mlflow=tmp_path.name)
    assert not caplog.text
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name(tmp_path.name).experiment_id])
    assert [(own.step, own.value) for own in client.get_metric_history(run.info.run_id, "loss")] == [(1, 2), (2, 1)]
    assert (run.data.metrics["eval/ndcg_at_10"], run.data.params["model.layers"]) == (0.5, "12")
    assert run.info.status == "FINISHED"


@pytest.mark.slow
def test_wandb_keeps_the_lines_offline(tmp_path, caplog):
    send(tmp_path, LINES, wandb="trial")
    assert not [record for record in caplog.records if record.name.startswith("jbert")]
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert json.loads((tmp_path / "trackers.json").read_text())["wandb:trial"] in file.name
    assert all(part in file.read_bytes() for part in (b"eval/ndcg@10", b"0.5", b"model.layers", b"trial"))


def test_lines_that_failed_are_sent_later_and_a_hang_is_given_up(tmp_path, monkeypatch, caplog):
    sent, failures, released = [], [SystemExit("down")], threading.Event()

    class Flaky:
        id = "1"

        def log(self, line):
            if failures:
                raise failures.pop()
            sent.append(line["step"])

        def finish(self, has_failed):
            released.wait()

    monkeypatch.setitem(trackers.TRACKERS, "wandb", lambda *_: Flaky())
    monkeypatch.setattr(trackers, "_SECONDS_TO_FINISH", 1)
    send(tmp_path, LINES, wandb="trial")
    released.set()
    assert sent == [1, 2]
    assert "goes on without it for now: down" in caplog.text
    assert "wandb is not answering" in caplog.text


def test_a_failing_tracker_leaves_the_run_as_it_would_be(finished_run, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://store")
    workdir = unfinished_copy(finished_run[0], tmp_path / "run")
    assert "mlflow has failed" in succeeds("train", f"--workdir={workdir}", "--config.train.mlflow=trial").err
    assert_same_run(workdir, finished_run[0])
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "uv sync --extra mlflow" in refusal("train", f"--workdir={workdir}")
