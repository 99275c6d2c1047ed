"""A run outlives its config: it resumes with the stored one, whatever has become of the shipped ones."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jbert.config import Config
from jbert.config.convert import flatten, sized_values, to_config
from jbert.config.loading import ConfigFile, Shipped, read_config_file
from jbert.config.sizing import BY_SIZE
from jbert.errors import UserError
from jbert.storage.files import read_json
from jbert.training.workdir import Workdir

log = logging.getLogger(__name__)

# The shipped configs as they were before work directories recorded them. It never changes.
_UNRECORDED = Path(__file__).with_name("unrecorded_configs.json")
_FOUND_IN_DATA = ("labels", "output", "metric")


def config_for(path: Path, file: ConfigFile | None, overrides: Mapping[str, Any]) -> tuple[Config, Shipped | None]:
    """The config to train with in this work directory, and the shipped ones that it is made of."""
    workdir = Workdir(path)
    if file is None:
        return _stored(workdir, overrides), None
    if not (workdir.has_run and workdir.has_checkpoint):
        return file.config, file.shipped
    if (recorded := workdir.shipped_configs()) is None:
        recorded = read_json(_UNRECORDED)
    if all(to_config(recorded.get(name, values)) == to_config(values) for name, values in file.shipped.items()):
        return file.config, file.shipped

    earlier = read_config_file(file.name, overrides, recorded)
    return _with_earlier_values(file.name, file.config, earlier.config, workdir), earlier.shipped


def config_from_values(config: Config, workdir: Workdir) -> Config:
    """For a config made in Python, which does not say what it is made of: undo any shipped one's whole change."""
    if not (workdir.has_run and workdir.has_checkpoint) or workdir.config().data.version > 1:
        return config
    given, stored = _flat(config), _flat(workdir.config())
    for name, values in read_json(_UNRECORDED).items():
        then, file = _flat(to_config(values)), read_config_file(name, {})
        now = _flat(file.config) | {key: sized_values(given | {key: BY_SIZE})[key] for key in file.sized}
        # A value of the user's own, which the run began with, says nothing of where the others came from.
        kept = {key: then[key] for key in then if then[key] != now[key] and not given[key] == stored[key] != then[key]}
        if kept and all((given[key], stored[key]) == (now[key], then[key]) for key in kept):
            return _with_earlier_values(name, config, to_config(given | kept), workdir)
    return config


def with_data_version(config: Config, workdir: Workdir) -> Config:
    """A run reads its files by the rules that it began with, and keeps the labels that it found by them."""
    if not (workdir.has_run and workdir.has_checkpoint):
        return config
    stored = workdir.config()
    if stored.data.version >= config.data.version:
        return config
    found = {key: getattr(config.finetune, key) or getattr(stored.finetune, key) for key in _FOUND_IN_DATA}
    data = dataclasses.replace(config.data, version=stored.data.version)
    return dataclasses.replace(config, data=data, finetune=dataclasses.replace(config.finetune, **found))


def _flat(config: Config) -> dict[str, Any]:
    return flatten(dataclasses.asdict(config))


def _with_earlier_values(name: str, config: Config, earlier: Config, workdir: Workdir) -> Config:
    now, then, stored = _flat(config), _flat(earlier), _flat(workdir.config())
    # A value that the run did not use, because a flag or an edited file overruled it, is not brought back.
    kept = {key: value for key, value in then.items() if value != now[key] and value in (stored[key], None, ())}
    if kept:
        listed = "".join(f"\n  {key}: {value} in this run, {now[key]} now" for key, value in kept.items())
        log.warning(
            f"{name} has changed since this run began, and the run goes on with its stored values:{listed}\n"
            "To use a new value, pass it as --config.KEY=VALUE, or pass another --workdir."
        )
    return to_config(now | kept)


def _stored(workdir: Workdir, overrides: Mapping[str, Any]) -> Config:
    if not workdir.has_run:
        raise UserError(f"{workdir.path} holds no run to resume. Pass --config to start one, as in --config=fast_tiny.")
    values = _flat(workdir.config())
    if "finetune.epochs" in overrides and values["finetune.task"]:
        values["train.steps"] = None  # the stored steps were counted from the old epochs
    return to_config({**values, **overrides})
