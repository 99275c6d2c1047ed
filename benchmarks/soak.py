"""Leave a two-host run to launch/tpu.sh through random faults, and compare its weights with an undisturbed run's.

The TPU is the tests' stand-in for gcloud, whose workers run the real trainer on the CPU. The bucket is on loopback.
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from benchmarks import faults
from benchmarks.common import report
from jbert.storage.files import files_in, to_path
from tests.launch.conftest import LAUNCH, World
from tests.support import emulator
from tests.support.processes import Host, free_port, host_flags
from tests.support.workdirs import saved

# Of a hundred faults.
_MIX = {
    "a host is killed": 22,
    "a preemption during a save": 16,
    "a preemption whose replacement fails": 8,
    "a gcloud call fails": 6,
    "storage requests fail": 40,
    "storage is down for a minute": 8,
}
_SAVE_EVERY, _SAVES_FOR_EACH_FAULT = 10, 4
_LONGEST_WAIT = 900  # seconds without a new checkpoint, after which the run would have needed a hand
_WORKER = """#!/bin/sh
echo $$ >"$WORLD/pid-$HOST"
JBERT_CACHE=$HOME/cache JAX_NUM_CPU_DEVICES=1 exec {python} "$@" --config.train.require_accelerator=false \\
  --coordinator=127.0.0.1:{port} --hosts=2 --host-index="$HOST"
"""


class Soak:
    """A supervised run, and the means to disturb it."""

    def __init__(self, scratch: Path, workdir: str, flags: list[str], storage: str, seed: int) -> None:
        self.world, self.draw, self.storage = World(scratch), random.Random(seed), storage
        self.checkpoints, self.log = to_path(workdir) / "checkpoints", scratch / "supervisor.log"
        (worker := scratch / "worker").write_text(_WORKER.format(python=sys.executable, port=free_port()))
        worker.chmod(0o755)
        env = os.environ | self.world.env | {"CHECKER": sys.executable, "WORKER_PYTHON": str(worker)}
        command = ["run", "pod", "--zone=z", "--accelerator-type=v6e-8", "--spot", "--delete-at-end", "--"]
        with self.log.open("w") as log:
            self.supervisor = subprocess.Popen(
                [LAUNCH / "tpu.sh", *command, *flags, f"--workdir={workdir}"],
                env=env,
                cwd=scratch,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _LONGEST_WAIT
        while not condition():
            if self.supervisor.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{self.log.read_text()[-6000:]}\nThe run has ended or hangs before all faults were dealt.")
            time.sleep(0.1)

    def newest(self) -> tuple[int, int]:
        """The newest whole checkpoint's step, and the newest that is begun."""
        names = [name.partition("/") for name in files_in(self.checkpoints)]
        steps = [(int(step), rest) for step, _, rest in names if step.isdecimal()]
        return max([0] + [step for step, rest in steps if rest == "checksums.json"]), max([(0, ""), *steps])[0]

    def await_progress(self) -> int:
        before, _ = self.newest()
        self.until(lambda: self.newest()[0] > before)
        return self.newest()[0]

    def kill(self, hosts: list[int], how: signal.Signals) -> None:
        pids = {host: self.pid(host) for host in hosts}
        for pid in pids.values():
            os.kill(pid, how)
        self.until(lambda: all(self.pid(host) != pid for host, pid in pids.items()))

    def pid(self, host: int) -> int:
        return int((self.world.folder / f"pid-{host}").read_text() or 0)

    def preempt(self) -> None:
        (self.world.folder / "state").write_text("SUSPENDING SERVICE\n")
        self.kill([0, 1], signal.SIGKILL)

    def deal(self, fault: str) -> None:
        """Returns once the fault has struck."""
        time.sleep(self.draw.uniform(0, 0.5))
        folder, host = self.world.folder, self.draw.randrange(2)
        if fault == "a host is killed":
            self.kill([host], self.draw.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
        elif fault == "a preemption during a save":
            self.until(lambda: len(set(self.newest())) == 2)
            self.preempt()
        elif fault == "a preemption whose replacement fails":
            (folder / "grants").write_text("FAILED\n" * self.draw.randint(1, 3))
            self.preempt()
        elif fault == "a gcloud call fails":
            (folder / "accident").write_text(
                f"{self.draw.choice(['list', 'delete', 'create', 'scp', 'ssh'])}* unchanged\n"
            )
            self.preempt()
            assert not (folder / "accident").exists()
        elif fault == "storage requests fail":
            kinds = [429, 500, 503, emulator.DROP, emulator.LOSE_ANSWER]
            self.fail_storage(seconds=3, share=0.3, kinds=kinds)
        else:
            self.fail_storage(seconds=60)

    def fail_storage(self, seconds: float, **order: object) -> None:
        before = emulator.set_faults(self.storage, count=0)
        while emulator.set_faults(self.storage, count=0) == before:
            emulator.set_faults(self.storage, seconds, **order)
            time.sleep(seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bucket", choices=["flat", "hierarchical"], default="flat")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    steps, started = _SAVE_EVERY * _SAVES_FOR_EACH_FAULT * flags.faults, time.monotonic()
    settings = faults.SETTINGS | {"train.steps": steps, "train.save_every": _SAVE_EVERY, "train.log_every": _SAVE_EVERY}
    settings |= {"train.eval_every": 100, "mesh.fsdp": None}
    train = ["--config=tiny", *(f"--config.{key}={value}" for key, value in settings.items())]
    plan = list(Counter(_MIX).elements()) * -(-flags.faults // 100)
    random.Random(flags.seed).shuffle(plan)

    with tempfile.TemporaryDirectory() as scratch, emulator.running() as storage, contextlib.ExitStack() as cleanup:
        os.environ.update(JAX_PLATFORMS="cpu", JAX_COMPILATION_CACHE_DIR=f"{scratch}/compiled")
        os.environ.update(XLA_FLAGS="--xla_backend_optimization_level=0", STORAGE_EMULATOR_HOST=storage)
        os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = f"{scratch}/none"  # so that no client can reach the real service
        calm = [*train, f"--workdir={scratch}/calm", f"--config.train.save_every={steps}"]
        faults.finish([Host([*calm, *own], devices=1) for own in host_flags(2)], seconds=None)

        workdir = f"gs://{emulator.FLAT if flags.bucket == 'flat' else emulator.TREE}/run"
        soak = Soak(Path(scratch), workdir, train, storage, flags.seed)
        cleanup.callback(lambda: soak.supervisor.poll() is None and os.killpg(soak.supervisor.pid, signal.SIGKILL))
        for number, fault in enumerate(plan[: flags.faults], 1):
            print(f"{number}: at step {soak.await_progress()}, {fault}", file=sys.stderr, flush=True)
            soak.deal(fault)
        status = soak.supervisor.wait()
        if status:
            sys.exit(soak.log.read_text()[-6000:])
        arrays = zip(*(jax.tree.leaves(saved(run, steps)) for run in (f"{scratch}/calm", workdir)), strict=True)
        same = [np.asarray(one).tobytes() == np.asarray(other).tobytes() for one, other in arrays]
        is_deleted = not Path(scratch, "state").exists() and Path(scratch, "uploaded.log").exists()
        restarts = sum(" start " in word for call in soak.world.calls("gcloud") for word in call) - 1

    for fault, count in Counter(plan[: flags.faults]).items():
        report(fault, str(count))
    report("restarts; minutes", f"{restarts}; {(time.monotonic() - started) / 60:.0f}")
    held = [
        report("arrays of weights and optimizer state with the same bits", str(sum(same)), str(len(same)), all(same)),
        report("the logs were saved and the TPU deleted", str(is_deleted), "True", is_deleted),
    ]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
