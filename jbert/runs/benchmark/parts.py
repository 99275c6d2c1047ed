"""The benchmark's parts. Each runs in the worker's process, and returns its entry for the report."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import platform
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jbert.config import Compute, MeshConfig, ModelConfig
from jbert.config.values import Kernel
from jbert.distributed import hardware, memory
from jbert.distributed.mesh import make_mesh
from jbert.errors import StoppedError, UserError
from jbert.progress import silenced
from jbert.runs import kernel_trials
from jbert.runs.benchmark.workload import Workload
from jbert.runs.cost_model import step_seconds
from jbert.runs.devices import keep_compiled_steps
from jbert.runs.fit import fit
from jbert.runs.run import Run
from jbert.training.checkpoints import Checkpoints
from jbert.training.loop import Loop, Step
from jbert.training.records import Line
from jbert.version import VERSION

Entry = dict[str, Any]

NORM_KERNEL = "fused_norm"
PEER_CONFIG, PEER_LENGTH = "large", 512

_TIMED_SECONDS, _FEWEST_INTERVALS = 3, 2
_STOP_STEP, _LAST_STEP = 3, 6
_FEW_LAYERS = {"model.layers": 2}
_OPTION_LAYERS, _OPTION_INTERVALS = {"model.layers": 4}, 4
_SAME_LOSS = {"bfloat16": 0.02, "float32": 1e-4}  # two runs that differ only in their rounding are closer than this


def describe_hardware() -> Entry:
    device = jax.devices()[0]
    if jax.process_count() > 1:
        raise UserError("The benchmark runs on one host. Run it on a machine by itself, such as a TPU VM of 4 chips.")
    chip = hardware.chip_of(device.device_kind)
    return {
        "platform": device.platform,
        "device_kind": device.device_kind,
        "devices": jax.device_count(),
        "memory_gib": memory.device_capacity() / hardware.GIB,
        "peak_teraflops": chip and chip.teraflops,
        "compiler_options": hardware.compiler_options(device.device_kind, jax.device_count()),
        "jbert": VERSION,
        "jax": jax.__version__,
        "python": platform.python_version(),
    }


def check_kernel(workload: Workload, kernel: Kernel | str, seq_len: int) -> Entry:
    """Compare a kernel's output and gradients with the plain path's, on BERT-large's layer."""
    _prepare_process(workload)
    heads, dropout = 2 if workload.is_shrunk else 16, 0 if kernel in ("cudnn", "splash") else 0.1
    model, mesh = ModelConfig(hidden=64 * heads, heads=heads, attention_dropout=dropout), make_mesh(MeshConfig())
    precision = model.precision_on(jax.default_backend())
    if kernel == NORM_KERNEL:
        error = kernel_trials.norm_error(model, Compute(precision), mesh, seq_len)
    else:
        error = kernel_trials.attention_error(model, Compute(precision, kernel), mesh, seq_len)  # type: ignore[arg-type]
    tolerance = kernel_trials.TOLERANCE[precision]
    entry = {"kernel": kernel, "seq_len": seq_len, "dropout": dropout, "precision": precision}
    return entry | {"error": _finite(error), "tolerance": tolerance, "agrees": error <= tolerance}


def time_step(workload: Workload, name: str, seq_len: int) -> Entry:
    """Train a config for some seconds, in the loop that `jbert train` uses."""
    _prepare_process(workload)
    started, run = time.monotonic(), workload.run(name, seq_len)
    (stage,), model = run.dataset.stages, run.config.model
    steps, computes = run.compiler.compile_stages(run.dataset.stage_data)
    with _logged_lines(workload, run, steps[stage]) as lines:
        first, ready = next(lines), time.monotonic()  # the first interval warms the device up
        timed = _for_some_seconds(lambda: next(lines))
    mesh, typical = run.trainer.mesh, sorted(timed, key=lambda line: line["tokens_per_second"])[len(timed) // 2]
    modelled_mfu, chip = None, hardware.chip_of(mesh.devices.flat[0].device_kind)
    if chip and (modelled := step_seconds(steps[stage].compiled.as_text() or "", mesh, model, stage)):
        flops = run.task.flops_per_token(seq_len) * stage.batch_size * seq_len
        modelled_mfu = flops / (chip.teraflops * 1e12 * mesh.size) / sum(modelled.values())
    return {
        "config": name,
        "seq_len": seq_len,
        "batch_size": stage.batch_size,
        "layers": model.layers,
        "hidden": model.hidden,
        **dataclasses.asdict(computes[seq_len]),
        "kernel_choice": [run.compiler.kernels[stage].account, run.compiler.kernels[stage].norm_account],
        "seconds_to_start": ready - started,
        "memory_gib": memory.bytes_needed(steps[stage].compiled) / hardware.GIB,
        "input_wait": typical["input_wait"],
        "tokens_per_second": typical["tokens_per_second"],
        "teraflops": typical["teraflops"],
        "mfu": typical.get("mfu"),
        "modelled_mfu": modelled_mfu,
        "steps_taken": timed[-1]["step"],
        "first_loss": _finite(first["loss"]),
        "last_loss": _finite(timed[-1]["loss"]),
    }


@silenced()  # so short a run is warned that it has learnt nothing
def stop_and_resume(workload: Workload) -> Entry:
    """Stop a small run with SIGTERM and resume it, and compare its losses with those of one that is left alone."""
    _prepare_process(workload)
    changes = _FEW_LAYERS | {"train.steps": _LAST_STEP, "train.log_every": 1, "train.eval_batches": 1}
    whole = fit(workload.config("base", 128, changes), workload.scratch / "left-alone")
    (choice,) = whole.run.compiler.kernels.values()  # a second timing could choose others, which round differently
    kernels = {"model.attention": choice.ranked[0], "model.fused_norm": choice.fused_norm}
    config, workdir = workload.config("base", 128, changes | kernels), workload.scratch / "stopped"

    def terminate(line: Line) -> None:
        if line["step"] == _STOP_STEP - 1:  # the loop takes one more step before it saves
            os.kill(os.getpid(), signal.SIGTERM)

    with contextlib.suppress(StoppedError):
        fit(config, workdir, callbacks=[terminate])
    with Checkpoints(workdir / "checkpoints") as checkpoints:
        stopped_at = checkpoints.resume_step()
    resumed = fit(config, workdir)
    pairs = zip(whole.lines[1:], resumed.lines[1:], strict=True)
    differences = [abs(expected["loss"] - found["loss"]) for expected, found in pairs]
    tolerance = _SAME_LOSS[whole.run.config.model.precision_on(jax.default_backend())]
    return {
        "config": "base",
        "layers": whole.run.config.model.layers,
        "stopped_at": stopped_at,
        "last_step": _LAST_STEP,
        "largest_loss_difference": _finite(max(differences)),
        "is_exact": not any(differences),
        "agrees": 0 < stopped_at < _LAST_STEP and all(difference <= tolerance for difference in differences),
    }


def time_peer(workload: Workload, compiled: bool) -> Entry:
    """Time Transformers on one device, with one device's share of jbert's batch. JAX must be kept to the CPU."""
    import torch

    from jbert.runs.benchmark.peer import Peer

    memory.reuse_freed_memory()
    device = "cpu" if workload.is_shrunk else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        return {"obstacle": "this PyTorch cannot use the GPU"}
    run = workload._replace(devices=1).run(PEER_CONFIG, PEER_LENGTH, {"train.micro_batches": 1})
    ((stage, read_rows, _),) = run.dataset.stage_data
    batch = jax.device_get(run.task.prepare(read_rows(stage.rows(0)), jax.random.key(0)))
    take_step = Peer(run.config, run.task.setup.vocab_size, device).leanest_step(batch, compiled)
    steps, tokens = _steps_in_an_interval(workload), int((batch.tokens.segment_ids > 0).sum())

    def tokens_per_second() -> float:
        started = time.perf_counter()
        float([take_step() for _ in range(steps)][-1])  # which waits for the device
        return steps * tokens / (time.perf_counter() - started)

    tokens_per_second()  # the first interval compiles
    speeds = _for_some_seconds(tokens_per_second)
    return {"torch": str(torch.__version__), "tokens_per_second": statistics.median(speeds)}


def try_option(workload: Workload, option: str) -> Entry:
    """Take the same steps with all of jbert's compiler options and without this one."""
    _prepare_process(workload)
    run, accepted, (speed_on, loss_on) = _with_all_options(workload)
    entry = {"option": option, "layers": run.config.model.layers, "is_refused": option not in accepted}
    if entry["is_refused"]:
        return entry | {"changes_loss": False}
    run.compiler.options = {name: value for name, value in accepted.items() if name != option}
    speed_off, loss_off = _speed_and_loss(workload, run)
    if loss_on is None or loss_off is None:
        changes_loss = loss_on != loss_off
    else:
        changes_loss = abs(loss_on - loss_off) > _SAME_LOSS[run.config.model.precision_on(jax.default_backend())]
    return entry | {
        "value": accepted[option],
        "tokens_per_second_on": speed_on,
        "tokens_per_second_off": speed_off,
        "loss_on": loss_on,
        "loss_off": loss_off,
        "changes_loss": changes_loss,
    }


@functools.cache
def _with_all_options(workload: Workload) -> tuple[Run, hardware.Options, tuple[float, float | None]]:
    """Return a shallow `large`, the options that the compiler accepts for it, and its speed and loss with them."""
    run = workload.run("large", 128, {} if workload.is_shrunk else _OPTION_LAYERS)
    figures = _speed_and_loss(workload, run)
    return run, run.compiler.options, figures


def _speed_and_loss(workload: Workload, run: Run) -> tuple[float, float | None]:
    """Compile the run's step and train it from the start. The loss is None if any update was not finite."""
    (step,) = run.compiler.compile_stages(run.dataset.stage_data)[0].values()
    with _logged_lines(workload, run, step) as lines:
        _, *timed = itertools.islice(lines, _OPTION_INTERVALS)
    speed = statistics.median(line["tokens_per_second"] for line in timed)
    return speed, None if timed[-1]["skipped_updates"] else _finite(timed[-1]["loss"])


@contextlib.contextmanager
def _logged_lines(workload: Workload, run: Run, step: Step) -> Iterator[Iterator[Line]]:
    """Train for as long as lines are taken, with no evaluation and no checkpoint, and whatever the loss does."""
    never, (data,) = run.config.train.last_step, run.dataset.stage_data
    config = dataclasses.replace(
        run.config.train, log_every=_steps_in_an_interval(workload), save_every=never, max_skipped_in_a_row=never
    )
    with Checkpoints(workload.scratch / "unused") as checkpoints:
        loop = Loop(run.trainer, run.trainer.init(), config, checkpoints, None)
        with contextlib.closing(loop.run([data._replace(evaluate=lambda *_: {})], {data.stage: step})) as reports:
            yield (report.line for report in reports if report.step and report.line)


def _for_some_seconds(time_interval: Callable[[], Any]) -> list[Any]:
    started, results = time.monotonic(), [time_interval()]
    while len(results) < _FEWEST_INTERVALS or time.monotonic() - started < _TIMED_SECONDS:
        results.append(time_interval())
    return results


def _steps_in_an_interval(workload: Workload) -> int:
    """An interval ends by waiting for the device, so on an accelerator it is long enough for that not to count."""
    return 2 if workload.is_shrunk else 20


@functools.cache
def _prepare_process(workload: Workload) -> None:
    memory.reuse_freed_memory()
    keep_compiled_steps(workload.scratch)


def _finite(value: float) -> float | None:
    """Return None for what JSON cannot hold."""
    return value if math.isfinite(value) else None
