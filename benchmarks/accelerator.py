"""On the accelerator at hand: check the kernels, and time base and large beside Transformers and the cost model."""

import argparse
import dataclasses
import importlib.util
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable

import jax
import numpy as np

from benchmarks.common import make_run, report
from benchmarks.contestants import AS_IT_COMES, AT_MASKS, COMPILED, Contestant
from benchmarks.speed import batches_at
from jbert.config import Compute, MeshConfig, ModelConfig
from jbert.distributed import hardware, hosts, memory
from jbert.distributed.feed import place
from jbert.distributed.mesh import make_mesh
from jbert.nn import kernels
from jbert.runs import kernel_choice
from jbert.runs.cost_model import step_seconds
from jbert.runs.run import Run

_VOCAB_SIZE = 30_522
_SECONDS_TO_TIME = 4
_OVER_TRANSFORMERS, _SHARE_AT_512 = 1.3, 0.4  # the targets for `large` on an H100


def check_kernels(lengths: list[int]) -> list[bool]:
    platform, mesh, held = jax.default_backend(), make_mesh(MeshConfig()), []
    published = ModelConfig()
    precision = published.precision_on(platform)
    if platform == "cpu":  # where the kernels are interpreted
        published = dataclasses.replace(published, hidden=128, heads=2)
    limit = kernel_choice.TOLERANCE[precision]
    names = kernel_choice.FUSED.get(platform, ["splash", "pallas_tpu", "pallas_gpu"])
    for name, length, dropout in itertools.product(names, lengths, [0.1, 0]):
        model, compute = dataclasses.replace(published, attention_dropout=dropout), Compute(precision, name)
        if not kernels.unsupported_reason(model, compute, platform, length):
            error, label = (
                kernel_choice.kernel_error(model, compute, mesh, length),
                f"{name} at {length}, dropout {dropout}",
            )
            held.append(report(f"{label}: off plain attention by", f"{error:.1e}", f"{limit:g}", error <= limit))
    return held


def median_seconds(take_step: Callable[[], float]) -> float:
    """The first step is left out, as it may compile."""
    seconds = []
    while len(seconds) < 3 or hosts.gather(sum(seconds[1:]) < _SECONDS_TO_TIME)[0]:
        seconds.append(take_step())
    return statistics.median(seconds[1:])


def time_jbert(run: Run) -> float:
    ((phase, read, _),), trainer, started = run.dataset.stages, run.trainer, time.perf_counter()
    plan, step = run.compiler.compile_phase(phase, read(np.arange(1)))
    step = memory.require_fit(step, run.compiler.capacity, "The step")
    costs = f"{memory.bytes_needed(step) / hardware.GIB:.1f} GiB, compiled in {time.perf_counter() - started:.0f} s"
    report("attention", run.compiler.kernels[phase].account)
    report("compute", f"{plan.compute.attention}, {plan}; {costs}")
    state, inputs = (
        trainer.init(),
        (place(trainer.mesh, read, phase.rows(0)), trainer.stop_votes(False), trainer.frozen),
    )

    def take_step() -> float:
        nonlocal state
        started = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, *inputs))
        return time.perf_counter() - started

    seconds, modelled = median_seconds(take_step), step_seconds(step.as_text(), trainer.mesh, run.config.model, phase)
    beside = f"{1e3 * sum(modelled.values()):,.1f} ms by the cost model" if modelled else "no cost model for this chip"
    report("jbert's step", f"{1e3 * seconds:,.1f} ms by the clock; {beside}")
    return seconds


def time_transformers(run: Run, setups: list[str]) -> float:
    """The fastest set-up, with one device's share of the batch. Each has the first GPU to itself while it runs."""
    batch, seconds = batches_at(run, 0)[1].take(slice(run.config.train.batch_size // jax.device_count())), []
    for setup in setups:
        with Contestant(setup, run.config, _VOCAB_SIZE, on_gpu=jax.default_backend() == "gpu") as peer:
            seconds.append(median_seconds(lambda peer=peer: peer.seconds_for(batch)))
        report(setup, f"{1e3 * seconds[-1]:,.1f} ms")
    return min(seconds)


def measure(name: str, rows: int, seq_len: int, setups: list[str]) -> list[bool]:
    print(f"\n{name}, {rows} x {seq_len} on each device")
    settings = {"train.batch_size": rows * jax.device_count(), "train.seq_len": seq_len, "train.long_fraction": 0}
    settings |= {"data.train": "builtin:python-docs", "data.tokenizer": None, "vocab.size": 2000}
    run, chip = make_run(name, settings, _VOCAB_SIZE), hardware.chip_of(jax.devices()[0].device_kind)
    seconds, held = time_jbert(run), []
    has_targets = name == "large" and chip == hardware.CHIPS["h100"]
    teraflops = rows * seq_len * run.task.flops_per_token(seq_len) / seconds / 1e12
    speed = f"{rows * seq_len / seconds:,.0f} tokens/s, {teraflops:,.2f} TFLOP/s"
    speed += f", {teraflops / chip.teraflops:.1%} of the peak" if chip else ""
    if chip and has_targets and seq_len == 512:
        held.append(report("each device", speed, f"{_SHARE_AT_512:.0%}", teraflops >= _SHARE_AT_512 * chip.teraflops))
    else:
        report("each device", speed)
    if setups:
        ratio, label = time_transformers(run, setups) / seconds, "jbert over Transformers' fastest"
        if has_targets:
            held.append(report(label, f"{ratio:.2f}", str(_OVER_TRANSFORMERS), ratio >= _OVER_TRANSFORMERS))
        else:
            report(label, f"{ratio:.2f}")
    return held


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", nargs="+", default=["base", "large"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[128, 512])
    parser.add_argument("--tokens", type=int, help="in a step, on each device; default: 32 rows, and 512 on a CPU")
    parser.add_argument("--alone", action="store_true", help="leave Transformers out")
    flags = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the same card
    hosts.join(None, timeout=120)
    memory.reuse_freed_memory()  # as the commands do
    report("devices", f"{jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}")
    setups = [] if flags.alone else [AS_IT_COMES, AT_MASKS, COMPILED]
    if setups and (jax.default_backend() == "tpu" or jax.process_count() > 1):
        parser.error("Transformers is timed on one host's GPU or CPU only. Pass --alone")
    if setups and not importlib.util.find_spec("transformers"):
        parser.error("Transformers is not installed. Run `uv sync --group test`, or pass --alone")
    held = check_kernels(flags.lengths)
    for name, seq_len in itertools.product(flags.configs, flags.lengths):
        tokens = flags.tokens or (512 if jax.default_backend() == "cpu" else 32 * seq_len)
        held += measure(name, max(tokens // seq_len, 1), seq_len, setups)
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
