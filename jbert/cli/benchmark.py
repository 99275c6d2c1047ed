"""Check and time the hardware at hand: the kernels, three configs, resuming and the compiler's options."""

from __future__ import annotations

import argparse
import time
from typing import TYPE_CHECKING, Any

from jbert.cli.flags import number_of, use_cpu
from jbert.errors import CheckFailedError
from jbert.storage.files import to_path

if TYPE_CHECKING:
    from jbert.runs.benchmark.schedule import Part, Report

_SECONDS_TO_START_AND_END = 5


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--minutes", type=number_of("minutes"), default=8, metavar="N", help="time limit; default: 8")
    parser.add_argument("--data", metavar="CORPUS", help="text or a token store; default: Python's own help texts")
    parser.add_argument("--output", default=".", metavar="DIR", help="the folder for benchmark.json; default: .")


def run(flags: argparse.Namespace) -> None:
    deadline = time.monotonic() + 60 * flags.minutes - _SECONDS_TO_START_AND_END
    use_cpu()  # The benchmark's child process uses the devices.
    from jbert.runs.benchmark.schedule import benchmark, faults

    path = to_path(flags.output) / "benchmark.json"
    report = benchmark(path, flags.data, deadline, _show)
    for entry in report["skipped"]:
        _print_row(entry["part"], f"skipped, as {entry['reason']}")
    print(f"\nThe report is in {path}.")
    if failures := faults(report):
        raise CheckFailedError(
            f"These failed or gave a wrong result: {', '.join(failures)}. The report has the figures."
        )


def _show(part: Part, report: Report) -> None:
    if report["failed"] and report["failed"][-1]["part"] == part.name:
        _print_row(part.name, f"FAILED: {report['failed'][-1]['reason']}")
        return
    result = report[part.section]
    _print_row(part.name, _DESCRIBE[part.section](result[-1] if isinstance(result, list) else result))


def _print_row(name: str, text: str) -> None:
    print(f"{name:<20}  {text}", flush=True)


def _figure(value: float | None, form: str) -> str:
    return "NOT FINITE" if value is None else format(value, form)


def _describe_kernel(entry: dict[str, Any]) -> str:
    verdict = "agrees with" if entry["agrees"] else "DIFFERS from"
    return f"{verdict} the plain path: off by {_figure(entry['error'], '.1e')}, and {entry['tolerance']:g} is allowed"


def _describe_step(entry: dict[str, Any]) -> str:
    text = f"{entry['tokens_per_second']:,.0f} tokens/s"
    text += f", {entry['mfu']:.1%} of the peak" if entry["mfu"] else f", {entry['teraflops']:.3g} TFLOP/s"
    if entry["modelled_mfu"]:
        text += f" ({entry['modelled_mfu']:.1%} by the cost model)"
    shape = f"{entry['layers']} layers of {entry['hidden']}, {entry['batch_size']} rows, {entry['attention']} attention"
    return f"{text}; loss {_figure(entry['first_loss'], '.2f')} to {_figure(entry['last_loss'], '.2f')}; {shape}"


def _describe_resume(entry: dict[str, Any]) -> str:
    verdict = "the same losses" if entry["agrees"] else "OTHER LOSSES"
    closeness = "bit for bit" if entry["is_exact"] else f"off by {_figure(entry['largest_loss_difference'], '.1e')}"
    return f"stopped at step {entry['stopped_at']} of {entry['last_step']}, and resumed with {verdict}, {closeness}"


def _describe_peer(entry: dict[str, Any]) -> str:
    text = f"{entry['setups'][-1]['tokens_per_second']:,.0f} tokens/s for {entry['config']} at {entry['seq_len']}"
    ratio = entry["jbert_over_fastest"]
    return f"{text}; on each device, jbert has {ratio:.2f} times the speed of the fastest so far" if ratio else text


def _describe_option(entry: dict[str, Any]) -> str:
    if entry["is_refused"]:
        return "refused by the compiler"
    text = f"{entry['tokens_per_second_on']:,.0f} tokens/s with it, {entry['tokens_per_second_off']:,.0f} without"
    if not entry["changes_loss"]:
        return text
    return f"{text}; it CHANGES THE LOSS from {_figure(entry['loss_off'], '.3f')} to {_figure(entry['loss_on'], '.3f')}"


_DESCRIBE = {
    "kernels": _describe_kernel,
    "steps": _describe_step,
    "resume": _describe_resume,
    "peer": _describe_peer,
    "options": _describe_option,
}
