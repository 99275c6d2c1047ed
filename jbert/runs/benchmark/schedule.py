"""Run the benchmark's parts within a time limit, the most important first, and keep the report up to date."""

import importlib.util
import logging
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from jbert.errors import UserError
from jbert.runs.benchmark import parts
from jbert.runs.benchmark.parts import NORM_KERNEL, PEER_CONFIG, PEER_LENGTH, Entry
from jbert.runs.benchmark.worker import PartFailedError, Worker
from jbert.runs.benchmark.workload import CONFIGS, LENGTHS, Workload, small_corpus
from jbert.runs.kernel_choice import FUSED
from jbert.storage.files import write_json

log = logging.getLogger(__name__)

Report = dict[str, Any]

SHRUNK = (
    "This is a CPU, so the models are shrunk and the kernels interpreted. The speeds say nothing of an accelerator."
)

_INTERPRETED = ["pallas_gpu", "pallas_tpu", "splash"]
_PEER_SETUPS = {"logits at masked positions only": False, "that under torch.compile": True}
_LONGEST_SHARE = 0.5  # of the whole time, for one part, so that one that hangs leaves time for the others
_NO_TIME, _NOT_REACHED = "no time was left", "the benchmark ended before this"


class Part(NamedTuple):
    """One result to find."""

    section: str  # of the report
    name: str
    function: Callable[[], Entry]
    obstacle: str | None = None  # why it cannot run here


def benchmark(path: Path, corpus: str | None, deadline: float, show: Callable[[Part, Report], None]) -> Report:
    """Write the report to `path` after each result, and return it by `deadline` on the monotonic clock."""
    longest = _LONGEST_SHARE * (deadline - time.monotonic())
    with tempfile.TemporaryDirectory(prefix="jbert-benchmark-") as scratch:
        text, jax_worker, torch_worker = small_corpus(corpus, Path(scratch)), Worker(), Worker(jax_on_cpu=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            report = _new_report(jax_worker, deadline)
            report["data"] = corpus or text
            workload = Workload(text, Path(scratch), report["hardware"]["devices"], report["hardware"]["is_shrunk"])
            waiting = _parts(workload, report["hardware"])
            report["skipped"] = [{"part": part.name, "reason": part.obstacle or _NOT_REACHED} for part in waiting]
            write_json(path, report)
            for part, unfinished in zip(waiting, list(report["skipped"]), strict=True):
                if part.obstacle:
                    continue
                worker, other = (torch_worker, jax_worker) if part.section == "peer" else (jax_worker, torch_worker)
                other.close()  # each library takes most of the device's memory
                _run_part(part, worker, min(deadline - time.monotonic(), longest), longest, report, unfinished)
                write_json(path, report)
                if unfinished not in report["skipped"]:
                    show(part, report)
        finally:
            jax_worker.close()
            torch_worker.close()
    return report


def faults(report: Report) -> list[str]:
    """Name what failed or gave a wrong result."""
    names = [failure["part"] for failure in report["failed"]]
    names += [f"{entry['kernel']} at {entry['seq_len']}" for entry in report["kernels"] if not entry["agrees"]]
    names += [f"{entry['config']} at {entry['seq_len']}" for entry in report["steps"] if entry["last_loss"] is None]
    if report["resume"] and not report["resume"]["agrees"]:
        names.append("resuming")
    return names + [entry["option"] for entry in report["options"] if entry["changes_loss"]]


def _new_report(worker: Worker, deadline: float) -> Report:
    try:
        hardware = worker.call(parts.describe_hardware, max(deadline - time.monotonic(), 0))
    except TimeoutError:
        raise UserError("JAX did not find its devices within the time. Pass more --minutes.") from None
    except PartFailedError as failure:
        raise UserError(f"The devices cannot be used ({failure}). See the message above, if there is one.") from None
    hardware["is_shrunk"] = hardware["platform"] == "cpu"
    log.info(f"Benchmarking {hardware['devices']} x {hardware['device_kind']} with JAX {hardware['jax']}.")
    if hardware["is_shrunk"]:
        hardware["note"] = SHRUNK
        log.info(SHRUNK)
    return {"hardware": hardware, "kernels": [], "steps": [], "resume": None, "peer": None, "options": [], "failed": []}


def _parts(workload: Workload, hardware: Entry) -> list[Part]:
    kernels: list[str] = [*FUSED.get(hardware["platform"], _INTERPRETED)]
    if hardware["platform"] != "tpu":
        kernels.append(NORM_KERNEL)
    obstacle = None
    if hardware["platform"] == "tpu":
        obstacle = "Transformers is timed on a GPU or a CPU only"
    elif missing := [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]:
        obstacle = f"{missing[0]} is not installed"
    return [
        *(
            Part("kernels", f"{kernel} at {length}", partial(parts.check_kernel, workload, kernel, length))
            for kernel in kernels
            for length in LENGTHS
        ),
        *(
            Part("steps", f"{name} at {length}", partial(parts.time_step, workload, name, length))
            for name in CONFIGS
            for length in LENGTHS
        ),
        Part("resume", "resuming", partial(parts.stop_and_resume, workload)),
        *(
            Part("peer", f"Transformers, {setup}", partial(parts.time_peer, workload, compiled), obstacle)
            for setup, compiled in _PEER_SETUPS.items()
        ),
        *(Part("options", name, partial(parts.try_option, workload, name)) for name in hardware["compiler_options"]),
    ]


def _run_part(part: Part, worker: Worker, seconds: float, longest: float, report: Report, unfinished: Entry) -> None:
    """Add the part's result or failure to the report in place of `unfinished`, or say there why it has none."""
    if seconds <= 0:
        unfinished["reason"] = _NO_TIME
        return
    try:
        entry = worker.call(part.function, seconds)
    except TimeoutError:
        unfinished["reason"] = _NO_TIME if seconds < longest else f"it took over {longest:,.0f} s, half of the time"
        return
    except PartFailedError as failure:
        report["failed"].append({"part": part.name, "reason": str(failure)})
    else:
        if "obstacle" in entry:
            unfinished["reason"] = entry["obstacle"]
            return
        if part.section == "peer":
            report["peer"] = _with_setup(report, {"setup": part.name} | entry)
        elif part.section == "resume":
            report["resume"] = entry
        else:
            report[part.section].append(entry)
    report["skipped"].remove(unfinished)


def _with_setup(report: Report, setup: Entry) -> Entry:
    """Return the report's `peer` with one more of Transformers' set-ups, and jbert's speed over the fastest."""
    setups = [*(report["peer"] or {}).get("setups", []), setup]
    fastest = max(entry["tokens_per_second"] for entry in setups)
    speeds = {(entry["config"], entry["seq_len"]): entry["tokens_per_second"] for entry in report["steps"]}
    speed = speeds.get((PEER_CONFIG, PEER_LENGTH))
    return {
        "config": PEER_CONFIG,
        "seq_len": PEER_LENGTH,
        "setups": setups,
        "tokens_per_second": fastest,
        "jbert_over_fastest": speed and speed / report["hardware"]["devices"] / fastest,
    }
