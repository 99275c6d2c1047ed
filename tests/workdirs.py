"""Compare work directories."""

import shutil

import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax import tree

from jbert.training.records import read_metrics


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
