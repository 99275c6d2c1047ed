import os
import shlex
import shutil
import signal
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins need GNU tools")

SUBMIT = ("slurm.sh", "--nodes=2", "--cpus-per-task=8", "--comment=it's $mine", "--", "--config=large")


def terminate_tasks(world):
    world.await_training()
    for pid in [int(file.read_text()) for file in world.folder.glob("attempts/*/pid")]:
        os.kill(pid, signal.SIGTERM)


def test_a_job_at_its_time_limit_saves_and_is_requeued_with_the_same_flags(world):
    job = world.start(*SUBMIT, *world.awkward, PLAN="train 0", SECONDS_LEFT="280")
    terminate_tasks(world)
    assert job.wait(20) == 0
    assert world.saved() == [0, 1]
    assert world.attempts(0) == world.attempts(1) == [[*world.prefix, "--config=large", *world.awkward]] * 2
    [call] = world.calls("sbatch")
    assert {"--requeue", "--open-mode=append", "--signal=TERM@300", *SUBMIT[1:4]} <= set(call)
    assert (world.folder / "cpus").read_text() == "8\n"


@pytest.mark.parametrize(
    ("plan", "seconds_left", "status", "attempts"),
    [
        ("1", 280, 1, 1),
        ("2", 280, 2, 1),
        ("75/kill 134 0", 86400, 0, 3),
        ("75/freeze 0", 86400, 0, 2),
        ("kill", 280, 137, 11),
        ("75/1", 86400, 75, 11),
        ("75 " * 12 + "0", 280, 0, 13),
        ("134 " * 6 + "75 " + "134 " * 6 + "0", 280, 0, 14),
    ],
    ids=[
        "bug",
        "mistake",
        "crashes",
        "frozen",
        "crash loop",
        "hidden bug",
        "time limits are free",
        "and clear the count",
    ],
)
def test_the_status_decides_on_a_requeue(world, plan, seconds_left, status, attempts):
    result = world.run(*SUBMIT, PLAN=plan, SECONDS_LEFT=str(seconds_left))
    assert (result.returncode, len(world.attempts())) == (status, attempts)
    assert not list(world.folder.glob("*.restarts"))


@pytest.mark.parametrize("script_is_signalled", [True, False])
def test_a_cancelled_job_saves_and_stays_cancelled(world, script_is_signalled):
    job = world.start(*SUBMIT, PLAN="train 0")
    world.await_training()
    (world.folder / "state").write_text("CANCELLED\n")
    if script_is_signalled:
        os.kill(int((world.folder / "job.pid").read_text()), signal.SIGTERM)
    terminate_tasks(world)
    assert (job.wait(20), world.saved(), len(world.attempts())) == (75, [0, 1], 1)


def test_the_dry_run_prints_the_submission_and_submits_nothing(world):
    plan = world.run("slurm.sh", "--dry-run", *SUBMIT[1:], *world.awkward).stdout
    assert not list(world.folder.iterdir())
    world.run(*SUBMIT, *world.awkward)
    assert shlex.split(plan) == ["sbatch", *world.calls("sbatch")[0]]


def test_mistakes_are_refused(world):
    assert "-- --config=CONFIG" in world.refusal("slurm.sh", "--nodes=2")
    assert "after a lone --" in world.refusal("slurm.sh", "--config=large")
    assert "set PYTHON" in world.refusal(*SUBMIT, PYTHON="no-such-python")
    for tool in ("bash", "dirname"):
        (world.folder / tool).symlink_to(shutil.which(tool))
    assert "sbatch is not on PATH" in world.refusal(*SUBMIT, PATH=str(world.folder))


@pytest.mark.parametrize("script", ["tpu.sh", "slurm.sh", "jobset.sh"])
def test_help_is_the_header_alone(world, script):
    result = world.run(script, "--help")
    assert result.returncode == 0
    assert f"  {script} " in result.stdout
    assert "pipefail" not in result.stdout
