"""A run outlives its config: it resumes with the stored one, whatever has become of the shipped ones."""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from jbert.config import Config
from jbert.config.convert import flatten, to_config
from jbert.config.loading import ConfigFile, Shipped, read_config_file
from jbert.errors import UserError
from jbert.training.workdir import FREE_TO_CHANGE, Workdir

log = logging.getLogger(__name__)

_FOUND_IN_DATA = ("finetune.labels", "finetune.output", "finetune.metric", "data.order")
_USERS_OWN = ("init", "finetune.task", *FREE_TO_CHANGE)  # no shipped config's change explains these


def config_for(path: Path, file: ConfigFile | None, overrides: Mapping[str, Any]) -> tuple[Config, Shipped | None]:
    """Return the config to train with in this work directory, and the shipped ones that it is made of."""
    workdir = Workdir(path)
    if file is None:
        return _stored(workdir, overrides), None
    if not (workdir.has_run and workdir.has_checkpoint):
        return file.config, file.shipped
    if (recorded := workdir.shipped_configs()) is None:
        return config_from_values(file.config, workdir, overrides), None
    if all(to_config(recorded.get(name, values)) == to_config(values) for name, values in file.shipped.items()):
        return file.config, file.shipped

    earlier = read_config_file(file.name, overrides, recorded)
    now, stored = _flat(file.config), _flat(workdir.config())
    # A value that the run did not use, because a flag or an edited file overruled it, is not brought back.
    kept = {
        key: then for key, then in _flat(earlier.config).items() if then != now[key] and then in (stored[key], None, ())
    }
    return _keeping(kept, now, file.name), earlier.shipped


def config_from_values(config: Config, workdir: Workdir, overridden: Collection[str] = ()) -> Config:
    """Return the config, but for a run that did not record its shipped configs, with that run's stored values."""
    if not (workdir.has_run and workdir.has_checkpoint) or workdir.shipped_configs() is not None:
        return config
    now, stored = _flat(config), _flat(workdir.config())

    def is_filled_in_later(key: str) -> bool:
        is_left_open = now[key] in (None, ()) and (bool(config.finetune.task) or key in _FOUND_IN_DATA)
        return is_left_open or (bool(config.source) and key.startswith("model.") and "dropout" not in key)

    differing = [key for key in now if now[key] != stored.get(key, now[key]) and key not in (*_USERS_OWN, *overridden)]
    return _keeping({key: stored[key] for key in differing if not is_filled_in_later(key)}, now, "The config")


def with_findings(config: Config, workdir: Workdir) -> Config:
    """Keep the labels, steps and order that an earlier reading of a run's files gave, as today's may give others."""
    if not (workdir.has_run and workdir.has_checkpoint and workdir.began_with_another_reading):
        return config
    now, stored, keys = _flat(config), _flat(workdir.config()), list(_FOUND_IN_DATA)
    if config.finetune.epochs in (None, stored["finetune.epochs"]):
        keys += ["finetune.epochs", "train.steps"]
    return to_config(now | {key: now[key] or stored[key] for key in keys})


def _flat(config: Config) -> dict[str, Any]:
    return flatten(dataclasses.asdict(config))


def _keeping(kept: dict[str, Any], now: dict[str, Any], name: str) -> Config:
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
