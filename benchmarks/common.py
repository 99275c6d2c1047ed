"""What the benchmarks share."""

import argparse
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jbert.config.loading import read_config_file
from jbert.distributed import memory
from jbert.runs.devices import devices_at_hand
from jbert.runs.resolve import resolve
from jbert.runs.run import Run, set_up
from jbert.storage.files import read_json, write_json


def make_run(config_name: str, overrides: dict[str, Any]) -> Run:
    given = read_config_file(config_name, overrides)
    return set_up(resolve(given, devices_at_hand(given.config)))


def novels(data: Path, results: Path) -> Path:
    """Return a copy of the three novels in UTF-8. One of them is published in Latin-1."""
    folder = Path(
        shutil.copytree(data / "gutenberg", results / "gutenberg", dirs_exist_ok=True, copy_function=shutil.copyfile)
    )
    (folder / "1661-8.txt").write_bytes((data / "gutenberg" / "1661-8.txt").read_bytes().decode("cp1252").encode())
    return folder


def kept(path: Path, measure: Callable[[], Any]) -> Any:
    """Return the measurement that this JSON file holds, after taking it if there is no such file."""
    if not path.exists():
        write_json(path, measure())
    return read_json(path)


def report(label: str, figure: str, target: str = "", holds: bool = True) -> bool:
    verdict = f"  (target: {target}; {'holds' if holds else 'MISSED'})" if target else ""
    print(f"{label:<57} {figure}{verdict}", flush=True)
    return holds


def measured(*command: object) -> tuple[float, float]:
    """The seconds from starting a command to its exit, and the peak megabytes of its largest process."""
    # Through a small process, since a child's peak starts at its parent's memory.
    code = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    code += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", code, *map(str, command)], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return time.perf_counter() - started, int(done.stdout.split()[-1]) / 1024


def run_parts(parser: argparse.ArgumentParser, parts: Sequence[Callable[[argparse.Namespace], list[bool]]]) -> int:
    """Runs those that the command line names, and gives the exit status."""
    by_name = {part.__name__: part for part in parts}
    parser.add_argument("parts", nargs="+", choices=by_name)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--results", type=Path, default=Path("runs"), help="a finished run in it is not repeated")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    memory.reuse_freed_memory()  # as `jbert train` does; here it serves PyTorch too
    held = [holds for name in flags.parts for holds in by_name[name](flags)]
    return 0 if all(held) else 1
