"""What users get: the notebook, and the package outside its checkout."""

import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import nbclient
import nbformat
import pytest
import uv

ROOT = Path(__file__).parents[1]

WITHOUT_EXTRAS = """
import json, sys
extras = "fastwarc langcodes pycld2 resiliparse w3lib nltk ot pytrec_eval rouge_score sacrebleu"
extras += " gcsfs mlflow onnx onnxruntime ray tensorflow_datasets wandb"
sys.modules.update(dict.fromkeys(extras.split()))
import jbert.api.public, jbert.metrics, jbert.runs.fit
from jbert.cli import main
print([main(command) for command in json.loads(sys.argv[1])])
"""


def test_pre_training_needs_no_extra_and_other_commands_name_theirs(small_flags, corpus_file, tmp_path):
    commands = [
        ["train", "--check", *small_flags, f"--workdir={tmp_path}/run"],
        ["clean", f"--input={corpus_file}", f"--output={tmp_path}/cleaned"],
        ["score", "--metric=bleu", f"--candidates={corpus_file}", f"--references={corpus_file}"],
    ]
    command = [sys.executable, "-c", WITHOUT_EXTRAS, json.dumps(commands)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout.endswith("[0, 2, 2]\n"), done.stderr
    for extra in ("clean", "metrics"):
        assert f"run `uv sync --extra {extra}` or `pip install '.[{extra}]'`" in done.stderr


def run_notebook(name, folder, monkeypatch):
    """Its outputs, and what they show."""
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    # These models are large enough to need optimised code. The first level gives that in under half the default's time.
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].replace("optimization_level=0", "optimization_level=1"))
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return outputs, [output.get("data", {}) for output in outputs]


@pytest.mark.slow
def test_the_research_notebook_runs_and_finds_that_pre_training_helps(tmp_path, monkeypatch):
    outputs, shown = run_notebook("research", tmp_path, monkeypatch)
    printed = "".join(output.get("text", "") for output in outputs)
    pages = "".join(data.get("text/html", "") for data in shown)
    assert "/random: better." in printed
    assert "mlm_loss" in printed.rpartition("masked_tokens")[0][-200:]
    assert "has failed" not in printed
    assert sum("image/png" in data for data in shown) == 2
    assert "2 encoder layers" in pages
    assert "<mark" in pages


@pytest.mark.slow
def test_the_tour_runs(tmp_path, monkeypatch):
    outputs, shown = run_notebook("tour", tmp_path, monkeypatch)
    assert any("Held out at step 60" in output.get("text", "") for output in outputs)
    assert sum("image/png" in data for data in shown) == 3
    full_bar = re.compile(r'<progress value="(\d+)" max="\1">.*step 60/60')
    assert any(full_bar.search(data.get("text/html", "")) for data in shown)
    assert any(data.get("text/plain") == "['money', 'river']" for data in shown)
    assert "model.safetensors" in shown[-1]["text/plain"]


@pytest.mark.slow
def test_the_wheel_trains_outside_the_checkout(tmp_path):
    def run(*command, **environment):
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(uv.find_uv_bin(), "build", "--wheel", "--out-dir", tmp_path, ROOT)
    run(
        uv.find_uv_bin(),
        "pip",
        "install",
        "--no-deps",
        "--target",
        "site",
        "--python",
        sys.executable,
        *tmp_path.glob("*.whl"),
    )
    # With -S, the checkout's own editable install is not on the path, and the dependencies are.
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    assert str(tmp_path) in run(sys.executable, "-S", "-c", "import jbert; print(jbert.__file__)", PYTHONPATH=path)
    train = [
        "train",
        "--config=tiny",
        "--config.train.steps=2",
        "--config.train.batch_size=4",
        "--config.model.hidden=16",
    ]
    assert "[MASK]" in run(sys.executable, "-S", tmp_path / "site" / "bin" / "jbert", *train, PYTHONPATH=path)
    shipped = tmp_path / "site" / "jbert" / "configs"
    assert {file.relative_to(shipped) for file in shipped.rglob("*.py")} == {
        file.relative_to(ROOT / "configs") for file in (ROOT / "configs").rglob("*.py")
    }
