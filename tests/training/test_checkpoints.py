import json
import random
import shutil
import signal
from pathlib import Path

import pytest

from jbert.storage.files import files_in
from jbert.training import checkpoints
from tests.support.helpers import jbert, refusal
from tests.support.workdirs import assert_same_run, unfinished_copy


def flip_a_bit(path, draw=random.Random(0)):  # noqa: B008
    content = bytearray(path.read_bytes())
    content[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
    path.write_bytes(content)


def largest_file(folder):
    return max((folder / name for name in files_in(folder)), key=lambda path: path.stat().st_size)


def names_in(workdir):
    return sorted(path.name for path in (workdir / "checkpoints").iterdir())


def test_a_flipped_bit_or_a_loss_is_found_in_every_file(finished_run, tmp_path):
    folder = shutil.copytree(finished_run[0] / "checkpoints" / "20", tmp_path / "20")
    assert len(files_in(folder)) > 10
    for name in files_in(folder):
        content = (folder / name).read_bytes()
        assert checkpoints.damage(folder) is None
        if content and name != checkpoints.CHECKSUMS:
            flip_a_bit(folder / name)
            assert checkpoints.damage(folder) == f"{name} has changed"
        (folder / name).unlink()
        assert checkpoints.damage(folder) == f"{name} is missing"
        (folder / name).write_bytes(content)


def test_the_checksum_is_crc32c(tmp_path):
    (tmp_path / "digits").write_text("123456789")
    checkpoints.seal(tmp_path)
    assert json.loads((tmp_path / checkpoints.CHECKSUMS).read_text()) == {"digits": "4waSgw=="}  # 0xE3069283


def test_a_damaged_checkpoint_is_not_exported_and_the_run_takes_the_one_before(small_flags, finished_run, tmp_path):
    workdir = shutil.copytree(finished_run[0], tmp_path / "run")
    flip_a_bit(victim := largest_file(workdir / "checkpoints" / "20"))
    damaged = victim.read_bytes()
    assert "--step: 14, 16" in refusal("export", f"--model={workdir}", f"--output={tmp_path / 'hf'}")
    assert not (tmp_path / "hf").exists()

    outcome = jbert("train", *small_flags, f"--workdir={workdir}")
    assert "warning: The checkpoint of step 20 is damaged" in outcome.err
    assert "resuming from step 16" in outcome.err
    assert names_in(workdir) == ["14", "16", "20", "20.damaged-1"]
    assert largest_file(workdir / "checkpoints" / "20.damaged-1").read_bytes() == damaged
    assert_same_run(workdir, finished_run[0])


def test_with_every_checkpoint_damaged_nothing_is_touched(small_flags, finished_run, tmp_path):
    workdir = shutil.copytree(finished_run[0], tmp_path / "run")
    for name in names_in(workdir):
        largest_file(workdir / "checkpoints" / name).unlink()
    before = files_in(workdir)
    assert "Every checkpoint" in refusal("train", *small_flags, f"--workdir={workdir}")
    assert set(files_in(workdir)) >= set(before) - {".lock"}


# Files may grow to 16 KB and no further once the run is about to save, which a writer meets as it meets a full disk.
FULL_DISK = """
import atexit, io, re, resource, signal, sys
from jbert.training.checkpoints import Checkpoints
save = Checkpoints.save
sys.stderr = log = io.StringIO()  # which must not share the limit
atexit.register(lambda: print(*re.findall("error: .*", log.getvalue()), file=sys.__stderr__))
def save_on_a_full_disk(*arguments):
    sys.dont_write_bytecode = True  # or the limit would leave a cut file for every later import
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16_384, resource.RLIM_INFINITY))
    save(*arguments)
Checkpoints.save = save_on_a_full_disk
"""

KILLED_IN_SAVE = """
import os
from jbert.training import checkpoints
checkpoints.seal = lambda folder: os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_a_full_disk_and_a_kill_during_a_save_leave_the_earlier_checkpoints(small_flags, finished_run, tmp_path, start):
    workdir = unfinished_copy(finished_run[0], tmp_path / "run")
    flags = [*small_flags, f"--workdir={workdir}"]
    full = start(flags, devices=4, prelude=FULL_DISK).outcome()
    assert full.status == 2
    assert "The checkpoint of step 20 could not be written" in full.err
    assert start(flags, devices=4, prelude=KILLED_IN_SAVE).outcome().status == -signal.SIGKILL
    assert names_in(workdir) == [".20.partial", "14", "16"]
    assert "resuming from step 16" in jbert("train", *flags).err
    assert names_in(workdir) == ["14", "16", "20"]
    assert_same_run(workdir, finished_run[0])


def test_a_save_that_fails_in_the_background_fails_the_run(small_flags, finished_run, tmp_path, monkeypatch):
    workdir = unfinished_copy(finished_run[0], tmp_path / "run")
    monkeypatch.setattr(checkpoints, "seal", lambda folder: Path(folder, "no", "room").write_text(""))
    outcome = jbert("train", *small_flags, f"--workdir={workdir}", "--config.train.save_every=17")
    assert outcome.status == 2
    assert "The checkpoint of step 17 could not be written" in outcome.err
    assert [name for name in names_in(workdir) if name.isdecimal()] == ["14", "16"]
