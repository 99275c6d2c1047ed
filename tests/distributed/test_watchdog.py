import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jbert.distributed import hosts, watchdog
from jbert.training.records import read_metrics
from tests.support.processes import host_flags, wait_for_step

STEP_SECONDS = 0.1


@pytest.fixture
def ends(monkeypatch):
    """The messages and statuses with which the watchdog would have ended the process."""
    found = []
    monkeypatch.setattr(hosts, "end_all", lambda *end: found.append(end))
    with watchdog.running(STEP_SECONDS):
        yield found


def work(kind, *durations, like=None):
    for seconds in durations:
        with watchdog.watching(kind, like):
            time.sleep(seconds)


def hang(ends, kind, like=None):
    """Until the watchdog acts, with room for a busy machine."""
    deadline = time.monotonic() + 200 * STEP_SECONDS
    with watchdog.watching(kind, like):
        while not ends and time.monotonic() < deadline:
            time.sleep(STEP_SECONDS)


def test_a_step_that_takes_far_longer_than_its_like_ends_the_run_with_the_stacks(ends, capfd):
    work("a step", 0, 0, 0)
    hang(ends, "a step")
    message, status = ends[0]
    assert status == 75
    assert "a step has taken over 0 s" in message
    assert "in hang\n" in capfd.readouterr().err


def test_slow_steps_other_work_and_callbacks_are_left_alone(ends):
    work("a step", STEP_SECONDS, STEP_SECONDS, STEP_SECONDS, 4 * STEP_SECONDS)
    work("a step", 0, 0, 0, like="short rows")
    work("a step", 2 * STEP_SECONDS, like="long rows")
    work("evaluating", 0, 0, 0, 3 * STEP_SECONDS)
    time.sleep(2 * STEP_SECONDS)
    assert ends == []


def test_on_a_cpu_a_first_step_may_compute_for_any_time_but_not_idle(ends):
    with watchdog.watching("a step"):
        deadline = time.monotonic() + 8 * STEP_SECONDS
        while time.monotonic() < deadline:
            pass
    assert ends == []
    hang(ends, "a step", like="another")
    assert ends


@pytest.mark.parametrize(
    ("pulse", "kind", "reason"), [(True, "a step", None), (None, "saving", "host 1 has been silent")]
)
def test_a_step_waits_for_a_busy_host_and_nothing_waits_for_a_silent_one(ends, monkeypatch, pulse, kind, reason):
    work(kind, 0, 0, 0)
    monkeypatch.setattr(hosts, "pulse", lambda is_busy: {"host 1": pulse})
    if reason:
        hang(ends, kind)
        assert reason in ends[0][0]
    else:
        work(kind, 3 * STEP_SECONDS)
        assert ends == []


# In the first attempt alone, the compiled step itself blocks for ever at step 9.
HANG = """
import os, pathlib, time, jax, jax.experimental
from jbert.training.step import Trainer

def hang_once(step):
    if step == 9 and not (marker := pathlib.Path(os.environ["HAS_HUNG"])).exists():
        marker.touch()
        time.sleep(3600)
    return step

def train_step(self, state, *inputs, plain=Trainer._train_step):
    return plain(self, state._replace(step=jax.experimental.io_callback(hang_once, state.step, state.step)), *inputs)

Trainer._train_step = train_step
"""


@pytest.mark.slow
def test_a_lone_process_that_hangs_inside_a_step_is_resumed_by_its_launcher(small_flags, finished_run, tmp_path):
    python, log, workdir = tmp_path / "python", tmp_path / "log", tmp_path / "run"
    main = "import sys; from jbert.cli import main; sys.exit(main(['train', *sys.argv[3:]]))"
    python.write_text(f"#!{sys.executable}\n{HANG}\n{main}")
    (tmp_path / "sleep").write_text("#!/bin/sh\n")  # the launcher's pause
    for program in (python, tmp_path / "sleep"):
        program.chmod(0o755)
    environment = {"PYTHON": python, "HAS_HUNG": tmp_path / "hung", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [Path(__file__).parents[2] / "launch/background.sh", log, *small_flags, f"--workdir={workdir}"]
    environment |= {"JAX_NUM_CPU_DEVICES": "1"}
    subprocess.run([*command, "--config.train.watchdog_seconds=3"], env=os.environ | environment, check=True)
    deadline = time.monotonic() + 240
    while "What to try next" not in (said := log.read_text()):
        assert time.monotonic() < deadline, said
        time.sleep(0.2)
    assert all(words in said for words in ("in hang_once", "a step has taken over", "status 75", "from step 7"))
    assert read_metrics(workdir)[-1]["loss"] == pytest.approx(read_metrics(finished_run[0])[-1]["loss"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_host_ends_the_other_with_75_and_the_same_command_resumes(small_flags, tmp_path, start, frozen):
    flags = [*small_flags, f"--workdir={tmp_path}", "--config.train.watchdog_seconds=5", "--config.train.steps=100000"]
    both = [start([*flags, *place]) for place in host_flags(2)]
    wait_for_step(tmp_path, 16, both[0])
    both[frozen].process.send_signal(signal.SIGSTOP)
    outcome = both[1 - frozen].outcome(60)
    assert outcome.status == 75
    assert "The watchdog has ended the run" in outcome.err
    assert "most recent call first" in outcome.err

    both[frozen].process.kill()
    both[frozen].process.wait()
    last = read_metrics(tmp_path)[-1]["step"]
    both = [start([*flags, *place]) for place in host_flags(2)]
    wait_for_step(tmp_path, last + 2, both[0])
    assert "resuming from step" in both[0].said()


# The first host takes 12 s over one line of the log, while the other waits for it in the next step.
SLOW_LOG = """
import time
from jbert.training.records import Records
Records.write = lambda self, line, plain=Records.write: (time.sleep(12 if line["step"] == 9 else 0), plain(self, line))
"""


@pytest.mark.slow
def test_a_host_that_is_slow_outside_the_step_does_not_end_the_other(small_flags, tmp_path, start):
    flags = [*small_flags, f"--workdir={tmp_path}", "--config.train.watchdog_seconds=5"]
    both = [start([*flags, *place], prelude=SLOW_LOG) for place in host_flags(2)]
    assert [host.outcome().status for host in both] == [0, 0]
