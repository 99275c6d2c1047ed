"""The flags and the report of `jbert train --check`."""

import argparse
import dataclasses
import pprint
from pathlib import Path

from jbert.cli.flags import positive, use_cpu
from jbert.config.loading import GivenConfig
from jbert.config.model import DROPOUT_KEYS, Architecture
from jbert.config.sizing import BY_SIZE, keys_sized_by_source
from jbert.errors import UserError
from jbert.progress import table

_ONLY_WITH_CHECK = ("topology", "slices", "elsewhere", "on_workers", "offline", "emit")


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("checking a run before you rent its devices")
    group.add_argument("--check", action="store_true", help="check all that needs no device, and do not train")
    group.add_argument(
        "--topology", metavar="NAME", help="the devices to check for, such as v6e-16, h100-8 or devices-12"
    )
    group.add_argument("--slices", type=positive, metavar="N", help="the number of TPU slices of that size")
    group.add_argument("--elsewhere", action="store_true", help="the workers do not see this machine's disk")
    group.add_argument("--on-workers", action="append", metavar="DIR", help="a folder that only the workers have")
    group.add_argument("--offline", action="store_true", help="skip the checks that need the network")
    group.add_argument("--emit", metavar="DIR", help="for launchers: write the whole config and the extras it needs")


def refuse_stray_flags(flags: argparse.Namespace) -> None:
    if stray := [name for name in _ONLY_WITH_CHECK if getattr(flags, name)]:
        raise UserError(f"--{stray[0].replace('_', '-')} is a flag of --check. Add that, or leave this out.")


def run(flags: argparse.Namespace, given: GivenConfig | None, workdir: str) -> None:
    use_cpu()
    from jbert.runs.check import Target, check_run

    target = Target(flags.topology, flags.slices or 1, flags.elsewhere, flags.on_workers or (), flags.offline)
    findings = check_run(given, flags.overrides, workdir, target)
    if flags.emit:
        whole = dataclasses.asdict(findings.given.config)
        if given and given.config.source:  # A shape key that is written out would count as the user's choice.
            unset = vars(Architecture()).keys() - {*given.chosen, *DROPOUT_KEYS}
            whole["model"] = {key: value for key, value in whole["model"].items() if key not in unset}
            for section, key in (name.split(".") for name in keys_sized_by_source(given.sized)):
                whole[section][key] = BY_SIZE
        values = pprint.pformat(whole, sort_dicts=False)
        source = f"from ml_collections import ConfigDict\n\n\ndef get_config():\n    return ConfigDict({values})\n"
        Path(flags.emit).mkdir(parents=True, exist_ok=True)
        Path(flags.emit, "launched.py").write_text(source, "utf-8")
        Path(flags.emit, "extras.txt").write_text("".join(f"{extra}\n" for extra in findings.extras))
    rows = [("checked", what) for what in findings.checked] + [("left out", what) for what in findings.left_out]
    print(table([*rows, ("extras", ", ".join(findings.extras) or "none")]))
