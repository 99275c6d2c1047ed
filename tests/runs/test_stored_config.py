"""A run resumes with the config that it began with."""

from pathlib import Path

import pytest

import jbert as api
from jbert.cli.flags import take_overrides
from jbert.config.loading import read_config_file
from jbert.runs.stored_config import stored_config, with_stored_values
from jbert.training.workdir import Workdir
from tests.support.helpers import change_shipped, jbert, refusal
from tests.support.workdirs import assert_same_run, unfinished_copy


def test_the_work_directory_alone_resumes_bit_for_bit(finished_run, tmp_path):
    workdir = unfinished_copy(finished_run[0], tmp_path / "run")
    assert "resuming from step 16" in jbert("train", f"--workdir={workdir}").err
    assert_same_run(workdir, finished_run[0])
    assert api.fit(None, workdir).module.architecture.hidden == 16


def test_flags_still_count_and_mistakes_are_refused(finished_run, tmp_path):
    assert stored_config(Workdir(finished_run[0]), {"train.log_every": "5"}).config.train.log_every == 5
    assert "seed: 0 there, 1 now" in refusal(
        "train", f"--workdir={unfinished_copy(finished_run[0], tmp_path / 'run')}", "--config.seed=1"
    )
    assert "holds no run to resume" in refusal("train", f"--workdir={tmp_path / 'nothing'}")
    assert "Pass --config to start a run" in refusal("train")


def test_more_epochs_count_the_steps_again():
    stored = Path(__file__).parents[1] / "formats" / "2" / "run"
    assert stored_config(Workdir(stored), {}).config.train.steps == 4
    assert stored_config(Workdir(stored), {"finetune.epochs": "9"}).config.train.steps is None


@pytest.mark.parametrize("changed", ["tiny", "base"])
@pytest.mark.slow
def test_the_same_command_goes_on_after_a_shipped_config_has_changed(
    small_flags, finished_run, tmp_path, shipped_folder, changed
):
    workdir = unfinished_copy(finished_run[0], tmp_path / "run")
    change_shipped(shipped_folder, changed, "config.optimizer.beta2 = 0.5")
    outcome = jbert("train", *small_flags, f"--workdir={workdir}")
    assert "tiny has changed since this run began" in outcome.err
    assert "optimizer.beta2: 0.999 in this run, 0.5 now" in outcome.err
    assert_same_run(workdir, finished_run[0])
    assert "0.999 in this run" in jbert("train", *small_flags, f"--workdir={workdir}").err
    assert "0.999 there, 0.5 now" in refusal(
        "train", *small_flags, f"--workdir={workdir}", "--config.optimizer.beta2=0.5"
    )


def test_a_user_s_file_keeps_what_it_took_from_a_shipped_config_and_no_more(
    small_flags, finished_run, tmp_path, shipped_folder
):
    mine = tmp_path / "mine.py"
    mine.write_text("import jbert\ndef get_config():\n    config = jbert.load_config('tiny')\n    return config\n")
    change_shipped(shipped_folder, "tiny", "config.optimizer.beta2 = 0.5")
    change_shipped(tmp_path, "mine", "config.seed = 3")
    _, overrides = take_overrides(small_flags)
    config = with_stored_values(read_config_file(str(mine), overrides), Workdir(finished_run[0])).config
    assert (config.optimizer.beta2, config.seed) == (0.999, 3)


def test_another_shipped_config_is_still_another_run(small_flags, finished_run, tmp_path):
    workdir = unfinished_copy(finished_run[0], tmp_path / "run")
    assert "holds a different run" in refusal("train", "--config=fast_tiny", *small_flags[1:], f"--workdir={workdir}")
