"""With JAX_PLATFORMS=tpu or cuda, JAX has no CPU back end."""

import pytest

from tests.support.helpers import python

# The CPU's client under another name stands in for the accelerator.
WITHOUT_A_CPU_BACK_END = """
import sys
import jax, pytest
from jax._src import xla_bridge

xla_bridge.register_backend_factory("accelerator", xla_bridge.make_cpu_client)
jax.config.update("jax_platforms", "accelerator")
with pytest.raises(RuntimeError, match="Unknown backend cpu"):
    jax.local_devices(backend="cpu")

import jbert
from jbert.cli import main

run, folder, text, *flags = sys.argv[1:]
print(jbert.load(run).embed(["The cat sees the dog."]).shape)
assert main(["embed", f"--model={run}", f"--input={text}", f"--output={folder}/vectors.npy"]) == 0
assert main(["train", *flags, f"--config.init={run}", "--config.train.steps=1", f"--workdir={folder}/run"]) == 0
"""


@pytest.mark.slow
def test_a_run_is_loaded_used_and_trained_further(finished_run, corpus_file, small_flags, tmp_path):
    flags = [flag for flag in small_flags if not flag.startswith(("--config.model.", "--config.vocab."))]
    outcome = python(WITHOUT_A_CPU_BACK_END, finished_run[0], tmp_path, corpus_file, *flags)
    assert outcome.returncode == 0, outcome.stderr
    assert outcome.stdout.startswith("(1, 16)")
