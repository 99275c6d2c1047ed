"""Kill a two-process run again and again at random moments, and compare its weights with an undisturbed run's."""

import argparse
import contextlib
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from benchmarks.common import report
from jbert.errors import EXIT_FAILED, EXIT_USER_ERROR
from jbert.training.records import read_metrics
from tests.support.processes import Host, host_flags
from tests.support.workdirs import figures, saved

_STEPS_FOR_EACH_KILL = 8
SETTINGS = {
    "model.layers": 1,
    "model.hidden": 32,
    "vocab.size": 500,
    "train.batch_size": 8,
    "train.seq_len": 32,
    "train.log_every": 1,
    "train.eval_every": 7,
    "train.eval_batches": 1,
    "train.save_every": 4,
    "mesh.fsdp": 2,
}


def start(workdir: Path, steps: int) -> list[Host]:
    flags = ["--config=tiny", f"--workdir={workdir}", f"--config.train.steps={steps}"]
    flags += [f"--config.{key}={value}" for key, value in SETTINGS.items()]
    return [Host([*flags, *own], devices=1) for own in host_flags(2)]


def finish(hosts: list[Host], seconds: float | None = 180) -> list[int]:
    with contextlib.ExitStack() as cleanup:
        for host in hosts:
            cleanup.callback(host.close)
        outcomes = [host.outcome(seconds) for host in hosts]
    for outcome in outcomes:
        if outcome.status in (EXIT_FAILED, EXIT_USER_ERROR):
            sys.exit(outcome.err)
    return [outcome.status for outcome in outcomes]


def wait_for(moment: str, workdir: Path, hosts: list[Host], draw: random.Random) -> None:
    def until(condition: Callable[[], bool]) -> None:
        while not condition() and hosts[0].process.poll() is None:
            time.sleep(0.002)

    if moment == "starting":
        until(lambda: "new run" in hosts[0].said() or "resuming" in hosts[0].said())
        time.sleep(draw.uniform(0, 2))
        return
    until(lambda: "Training " in hosts[0].said())
    time.sleep(draw.uniform(0, 0.5))
    if moment == "saving":
        until(lambda: any((workdir / "checkpoints").glob(".*")))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    draw, steps = random.Random(flags.seed), _STEPS_FOR_EACH_KILL * flags.kills
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(JAX_PLATFORMS="cpu", JAX_COMPILATION_CACHE_DIR=f"{scratch}/compiled")
        os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # each restart compiles
        calm, troubled = Path(scratch, "calm"), Path(scratch, "troubled")
        ended_well = finish(start(calm, steps)) == [0, 0]
        kills: Counter[str] = Counter()
        kinds = list(itertools.product(["starting", *["training", "saving"] * 2], [signal.SIGKILL, signal.SIGTERM]))
        draw.shuffle(kinds)
        for moment, how in itertools.islice(itertools.cycle(kinds), flags.kills):
            hosts, victim = start(troubled, steps), draw.randrange(2)
            wait_for(moment, troubled, hosts, draw)
            hosts[victim].process.send_signal(how)
            statuses = finish(hosts)
            kills[f"{how.name} while {moment}"] += 0 not in statuses
            step = max((line["step"] for line in read_metrics(troubled)), default=0)
            print(f"{how.name} to host {victim} while {moment}, by step {step}: statuses {statuses}", file=sys.stderr)
        ended_well &= finish(start(troubled, steps)) == [0, 0]
        arrays = zip(*(jax.tree.leaves(saved(run, steps)) for run in (calm, troubled)), strict=True)
        same = [np.asarray(one).tobytes() == np.asarray(other).tobytes() for one, other in arrays]
        same_figures = figures(calm) == figures(troubled)
    for what, count in sorted(kills.items()):
        report(what, str(count))
    held = [
        report("runs cut short", str(kills.total()), str(flags.kills), kills.total() == flags.kills and ended_well),
        report("arrays of weights and optimizer state with the same bits", str(sum(same)), str(len(same)), all(same)),
        report("the same figures in metrics.jsonl", str(same_figures), "True", same_figures),
    ]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
