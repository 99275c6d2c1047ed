"""Compare work directories."""

import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from jax import tree

from jbert.training.records import read_metrics
from tests.support.helpers import flags, succeeds
from tests.support.processes import host_flags


def saved(workdir, step=20):
    def read(folder):
        handler = ocp.PyTreeCheckpointHandler()
        as_numpy = tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), handler.metadata(folder).tree)
        return handler.restore(folder, args=ocp.args.PyTreeRestore(restore_args=as_numpy))

    return [read(epath.Path(workdir) / "checkpoints" / str(step) / item) for item in ("params", "training")]


def figures(workdir):
    timings = ("tokens_per_second", "teraflops", "peak_memory_gib", "input_wait")
    return [{name: value for name, value in line.items() if name not in timings} for line in read_metrics(workdir)]


def assert_same_run(workdir, reference, step=20):
    tree.map(np.testing.assert_array_equal, saved(workdir, step), saved(reference, step))
    assert figures(workdir) == figures(reference)


def unfinished_copy(finished, workdir):
    """A copy that resumes from step 16."""
    shutil.copytree(finished, workdir)
    shutil.rmtree(workdir / "checkpoints" / "20")
    return workdir


def assert_resumes_alone_and_on_two_hosts(run, command, start, mesh, keys):
    """From the checkpoint before the last of six steps: bit for bit alone, and with the same `keys` on two hosts."""

    def halfway(name):
        shutil.rmtree(shutil.copytree(run, run.parent / name) / "checkpoints" / "6")
        return [*command, f"--workdir={run.parent / name}"]

    succeeds("train", *halfway("resumed"))
    assert_same_run(run.parent / "resumed", run, step=6)
    sharded = [*halfway("sharded"), *flags(mesh)]
    for host in [start([*sharded, *own], devices=2) for own in host_flags(2)]:
        outcome = host.outcome(400)
        assert outcome.status == 0, outcome.err
    for found, expected in zip(*(read_metrics(own)[-3:] for own in (run.parent / "sharded", run)), strict=True):
        for key in expected.keys() & keys:
            assert found[key] == pytest.approx(expected[key], rel=1e-4)
