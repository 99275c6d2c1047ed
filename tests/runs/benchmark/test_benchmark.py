import functools
import json
import os
import shutil
import time
import tomllib
import types
from pathlib import Path

import pytest

from jbert.runs import compiler
from jbert.runs.benchmark import parts, schedule
from jbert.runs.benchmark.schedule import Part
from jbert.runs.benchmark.workload import CONFIGS, LENGTHS, Workload, small_corpus
from jbert.version import VERSION
from tests.support.helpers import jbert, python, refusal

ROOT = Path(__file__).parents[3]


def kernel_part(name, agrees=True):
    return Part("kernels", name, functools.partial(dict, kernel=name, seq_len=1, error=0.5, tolerance=1, agrees=agrees))


@pytest.mark.slow
def test_a_part_that_fails_crashes_or_hangs_costs_that_part_alone(monkeypatch, tmp_path):
    listed = [
        Part("kernels", "raises", functools.partial(int, "one")),
        Part("kernels", "crashes", functools.partial(os._exit, 7)),
        kernel_part("wrong", agrees=False),
        Part("peer", "absent", print, "torch is not installed"),
        Part("kernels", "hangs", functools.partial(time.sleep, 600)),
        kernel_part("right"),
        Part("kernels", "hangs too", functools.partial(time.sleep, 600)),
        kernel_part("late"),
    ]
    monkeypatch.setattr(schedule, "_parts", lambda *_: listed)
    monkeypatch.setattr(schedule, "_LONGEST_SHARE", 25 / 600)
    written, last_second = [], time.monotonic() + 600 - 6

    def write_json(_, report):
        """Once the right result is in, the clock jumps to the last second, however fast this machine is."""
        written.append(json.loads(json.dumps(report)))
        if len(report["kernels"]) == 2 and schedule.time is time:
            ahead = last_second - time.monotonic()
            monkeypatch.setattr(schedule, "time", types.SimpleNamespace(monotonic=lambda: time.monotonic() + ahead))

    allowed, call = [], schedule.Worker.call

    def call_briefly(worker, function, seconds):
        """Note the time that the first part that hangs is allowed, and wait for only a second of it."""
        if function is listed[4].function:
            allowed.append(seconds)
            seconds = 1
        return call(worker, function, seconds)

    monkeypatch.setattr(schedule, "write_json", write_json)
    monkeypatch.setattr(schedule.Worker, "call", call_briefly)
    outcome, report = jbert("benchmark", "--minutes=10", f"--output={tmp_path}"), written[-1]
    assert schedule.time.monotonic() < last_second + 6
    assert allowed == [pytest.approx(25, abs=1)]
    assert (outcome.status, "wrong result: raises, crashes, wrong at 1." in outcome.err) == (1, True)
    assert [entry["kernel"] for entry in report["kernels"]] == ["wrong", "right"]
    assert ["ValueError" in report["failed"][0]["reason"], "status 7" in report["failed"][1]["reason"]] == [True] * 2
    assert [entry["part"] for entry in report["skipped"]] == ["absent", "hangs", "hangs too", "late"]
    assert report["skipped"][-1]["reason"] == "no time was left"
    # What a kill after the third part would have left.
    assert (len(written[3]["kernels"]), len(written[3]["skipped"])) == (1, 5)


NOT_INSTALLED = """
import importlib.metadata, socket, sys
for name in ("backports", "chardet", "torch", "transformers", "fastwarc", "nltk", "openpyxl", "pyarrow", "sacrebleu"):
    sys.modules[name] = None
def version(name, found=importlib.metadata.version):
    return found("no-such-package" if name == "jbert" else name)
importlib.metadata.version = version
socket.socket.connect = None
"""


@pytest.mark.slow
def test_a_bare_copy_with_no_network_and_no_corpus_gets_its_report(tmp_path, monkeypatch):
    for folder in ("jbert", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "sitecustomize.py").write_text(NOT_INSTALLED)  # for the worker's process too
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    code = "import sys; from jbert.runs.benchmark import schedule; from jbert.cli import main; "
    code += "schedule.CONFIGS, schedule.LENGTHS = ['fast'], [128]; sys.exit(main(['benchmark']))"
    outcome = python(code, cwd=tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    assert "the models are shrunk" in outcome.stderr
    report = json.loads((tmp_path / "benchmark.json").read_text())
    assert [entry["kernel"] for entry in report["kernels"] if entry["agrees"]] == [
        "pallas_gpu",
        "pallas_tpu",
        "splash",
        "fused_norm",
    ]
    (step,) = report["steps"]
    assert (step["config"], step["mfu"], step["modelled_mfu"]) == ("fast", None, None)
    assert step["last_loss"] < step["first_loss"]
    assert (report["resume"]["stopped_at"], report["resume"]["is_exact"]) == (3, True)
    assert {entry["reason"] for entry in report["skipped"]} == {"torch is not installed"}


@pytest.fixture
def workload(corpus_file, tmp_path, monkeypatch):
    monkeypatch.setattr("jbert.runs.benchmark.workload._CPU_WIDTHS", {"large": 64})
    monkeypatch.setattr("jbert.runs.benchmark.workload._CPU_LAYERS", 1)
    monkeypatch.setattr(parts, "_prepare_process", lambda _: None)
    monkeypatch.setattr(parts.memory, "reuse_freed_memory", lambda: None)
    monkeypatch.setattr(parts, "_TIMED_SECONDS", 0)
    return Workload(small_corpus(str(corpus_file), tmp_path), tmp_path, devices=1, is_shrunk=True)


@pytest.mark.slow
def test_an_option_that_is_refused_and_one_that_changes_the_loss_are_reported(workload, monkeypatch):
    harmless, harmful, plain = "xla_cpu_enable_fast_min_max", "xla_cpu_ftz", compiler.Trainer.compile

    def compile_step(trainer, row, batch_size, options):
        """As a compiler whose second option gives NaN."""
        faulty = trainer.variant(trainer.task.with_compute(trainer.task.setup.compute), 1)
        faulty.task.loss_weights = {"mlm": float("nan") if harmful in options else 1.0}
        return plain(faulty, row, batch_size, options)

    monkeypatch.setattr(compiler, "compiler_options", lambda *_: {harmless: False, harmful: True, "xla_unknown": 1})
    monkeypatch.setattr(compiler.Trainer, "compile", compile_step)
    entries = [parts.try_option(workload, option) for option in ("xla_unknown", harmful, harmless)]
    assert [(entry["is_refused"], entry["changes_loss"]) for entry in entries] == [
        (True, False),
        (False, True),
        (False, False),
    ]
    assert (entries[1]["loss_on"], entries[1]["loss_off"] > 0, entries[1]["tokens_per_second_off"] > 0) == (
        None,
        True,
        True,
    )


@pytest.mark.slow
def test_transformers_is_timed_and_compared_device_for_device(workload, monkeypatch):
    monkeypatch.setattr("jbert.runs.benchmark.workload._CPU_TOKENS", 2048)  # a row for each of the tests' devices
    setup = parts.time_peer(workload, compiled=False)
    ours = {"config": "large", "seq_len": 512, "tokens_per_second": 12 * setup["tokens_per_second"]}
    slower = setup | {"tokens_per_second": 1}
    report = {"hardware": {"devices": 8}, "steps": [ours], "peer": {"setups": [setup]}}
    assert schedule._with_setup(report, slower)["jbert_over_fastest"] == pytest.approx(1.5)


def test_on_accelerators_each_device_gets_its_share_of_a_node_s_batch_and_the_whole_model(tmp_path):
    workload = Workload("text", tmp_path, devices=4, is_shrunk=False)
    configs = [workload.config(name, length).config for name in CONFIGS for length in LENGTHS]
    assert [config.train.batch_size // 4 for config in configs] == [32, 32, 64, 256, 32, 32]
    assert [config.model.layers for config in configs] == [24, 24, 22, 22, 12, 12]


def test_mistakes_are_refused_before_any_work(tmp_path):
    assert "above 0" in refusal("benchmark", "--minutes=0")
    assert "No file matches" in refusal("benchmark", f"--data={tmp_path / 'missing'}", f"--output={tmp_path}")
    assert not list(tmp_path.iterdir())


def test_the_source_knows_the_package_s_version():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == VERSION
