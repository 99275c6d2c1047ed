import math
import re

import pytest

from jbert.runs.summary import final_loss
from jbert.training.records import read_metrics
from tests.support.helpers import flags, jbert


def lines_until(last, loss):
    return [{"step": 0}, *({"step": step, "loss": loss(step)} for step in range(10, last + 1, 10))]


def test_a_power_law_is_followed_to_the_end_whatever_came_before_it():
    lines = lines_until(300, lambda step: 7.0 if step <= 150 else 20 * step**-0.25)
    lines[-2]["loss"], lines[-3]["loss"] = None, math.nan  # every update was skipped
    assert final_loss(lines, 1_296) == pytest.approx(20 / 6)


@pytest.mark.parametrize(("step", "last_step"), [(190, 1_000), (50, 100), (100, 100)])
def test_nothing_is_said_too_early_of_too_few_lines_or_at_the_end(step, last_step):
    assert final_loss(lines_until(step, lambda step: 100 / step), last_step) is None


def test_a_rise_is_not_extrapolated():
    assert 5 < final_loss(lines_until(200, lambda step: 5 + step / 200), 1_000) < 6


@pytest.mark.slow
def test_a_run_shows_its_forecast_and_counts_its_progress_in_operations(small_flags, tmp_path):
    settings = {"train.steps": 20, "train.log_every": 1, "train.long_fraction": 0.5, "train.eval_every": 20}
    settings |= {"train.seq_len": 16, "train.long_seq_len": 48, "train.batch_size": 4, "train.long_batch_size": 4}
    outcome = jbert("train", *small_flags, *flags(settings), f"--workdir={tmp_path}")
    share, forecast = re.search(r"(\d+)%  step 10/20  loss [\d.]+, heading for ([\d.]+)", outcome.err).groups()
    assert 20 <= int(share) <= 25  # a later step has three times the tokens, and each attends further
    assert float(forecast) == pytest.approx(final_loss(read_metrics(tmp_path)[:11], 20), abs=0.005)
