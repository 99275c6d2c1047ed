"""`train --check`: all that can be refused without the devices, so that nobody rents them to learn of a typo."""

import dataclasses
import importlib.util
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from jbert.config import Config
from jbert.config.loading import GivenConfig
from jbert.config.sections import PUBLISHED_VOCABULARY
from jbert.data.sources.file import PYTHON_DOCS
from jbert.data.sources.find import TFDS_PREFIX, find_files
from jbert.datasets import find_data
from jbert.datasets.stand_in import StandInData
from jbert.distributed.hardware import CHIPS, GIB
from jbert.distributed.topologies import named_devices
from jbert.errors import ServiceError, UserError, first_line
from jbert.loading.sources import load_weights
from jbert.runs.devices import Devices
from jbert.runs.resolve import check_batches, check_model, resolve, with_task
from jbert.runs.stored_config import stored_config
from jbert.storage import hub
from jbert.storage.buckets import is_remote
from jbert.storage.files import to_path, write_bytes
from jbert.tokenizer import Tokenizer
from jbert.training.trackers import TRACKERS, require_trackers
from jbert.training.workdir import Workdir

_MODULES = {"gcs": "gcsfs", "tfds": "tensorflow_datasets"}  # by extra
_MODEL_KEYS = ("init", "pretrain.teacher", "data.tokenizer", "finetune.miner")
_SMALLEST_MEMORY = int(min(chip.memory_gib for chip in CHIPS.values()) * GIB)  # it never decides whether rows divide


@dataclasses.dataclass(frozen=True)
class Target:
    """Where the run is to go, and what may be asked on the way."""

    topology: str | None = None
    slices: int = 1
    elsewhere: bool = False  # the workers do not see this machine's disk
    on_workers: Sequence[str] = ()  # folders that only they have
    offline: bool = False


class Findings(NamedTuple):
    """Of a run that nothing speaks against."""

    given: GivenConfig
    checked: list[str]
    left_out: list[str]
    extras: list[str]


class _CheckedData(StandInData):
    """It checks a run's data as far as it can be seen from here. Only a tokenizer that is given is used on it."""

    def __init__(self, config: Config, unseen: Mapping[str, str], target: Target) -> None:
        super().__init__(Config())
        self._data = None if unseen.keys() - set(_MODEL_KEYS) else find_data(config)
        self._can_load_tokenizer, self.has_tokenizer = "data.tokenizer" not in unseen, True
        for key, path in () if self._data else _paths(config):
            if key not in _MODEL_KEYS and not _why_unseen(key, path, target):
                find_files([path])

    def given_tokenizer(self, config: Config) -> Tokenizer | None:
        return self._data.given_tokenizer(config) if self._data and self._can_load_tokenizer else None

    def learn_tokenizer(self, config: Config) -> Tokenizer:
        self.has_tokenizer = False
        return super().learn_tokenizer(config)

    def complete_config(self, config: Config, tokenizer: Tokenizer | None) -> Config:
        tokenizer = tokenizer if self.has_tokenizer else None
        if self._data:
            self._data.check(config, tokenizer)
        return self._data.complete_config(config, tokenizer) if self._data and tokenizer else config


def check_run(given: GivenConfig | None, overrides: Mapping[str, Any], workdir_name: str, target: Target) -> Findings:
    """Resolve the run as `train` would, and say what was left out. Mistakes that cost no request come first."""
    devices = Devices(named_devices(target.topology, target.slices) if target.topology else [], _SMALLEST_MEMORY)
    _check_place("--workdir", workdir_name, target)
    why_not_workdir = _why_unseen("--workdir", workdir_name, target)
    workdir = None if why_not_workdir else Workdir(to_path(workdir_name))
    if given is None:
        if workdir is None:
            raise UserError(f"Without --config, the run's own is checked, and {why_not_workdir}. Pass --config.")
        given = stored_config(workdir, overrides)
    config, paths = with_task(given.config, given.config.model), list(_paths(given.config))
    for key, path in paths:
        _check_place(key, path, target)
    extras = _extras([workdir_name, *(path for _, path in paths)], target)
    extras += [name for name in TRACKERS if getattr(config.train, name)]
    if not target.elsewhere:
        require_trackers(config.train)
    if not config.source:
        check_model(config)
        check_batches(config, devices)

    unseen = {key: why for key, path in paths if (why := _why_unseen(key, path, target))}
    checked, left_out = ["the config's keys and values"], [f"{key}: {why}" for key, why in unseen.items()]
    if workdir:
        workdir.check_is_ours()
        _check_writable(workdir.path)
        checked.append("that the work directory can be written, by you")
    else:
        left_out.insert(0, f"the work directory: {why_not_workdir}")

    if config.source and not unseen.keys().isdisjoint(_MODEL_KEYS):
        _CheckedData(config, unseen, target).complete_config(config, None)
        if len(devices.all) <= config.train.batch_size:  # with fewer rows, it depends on the unknown model's heads
            check_batches(config, devices)
        has_tokenizer = False
    else:
        with hub.pinned(workdir.revisions() if workdir else {}):
            resolved = resolve(given, devices, workdir, lambda config: _CheckedData(config, unseen, target))
            if config.finetune.miner and not (workdir and workdir.has_checkpoint):  # which has the negatives
                load_weights(config.finetune.miner)
        if workdir and workdir.has_run and not unseen:
            workdir.check_config(resolved.config)
        has_tokenizer = cast(_CheckedData, resolved.data).has_tokenizer
    if unseen.keys() <= set(_MODEL_KEYS):
        checked.append("that the data is there and can be read" + (", with this tokenizer" if has_tokenizer else ""))
    if devices.all:
        checked.append(f"the batches, against {len(devices.all):,} device(s)")
    else:
        left_out.append("the batches against the devices: --topology names those")
    return Findings(given, checked, [*left_out, "the devices' memory: `jbert plan` compiles the step"], extras)


def _paths(config: Config) -> Iterator[tuple[str, str]]:
    models = config.init, config.pretrain.teacher, config.data.tokenizer, config.finetune.miner
    for key, path in zip(_MODEL_KEYS, models, strict=True):
        if path and not (key == "data.tokenizer" and config.source and path == PUBLISHED_VOCABULARY):
            yield key, path
    sections = {"data": config.data} | {f"tasks.{name}.data": own.data for name, own in config.tasks.items()}
    for section, data in sections.items():
        yield from ((f"{section}.train", path) for path in data.train)
        yield from ((f"{section}.eval", path) for path in data.eval)


def _is_on_hub(key: str, path: str) -> bool:
    return key in _MODEL_KEYS and hub.is_hub_name(path) and not os.path.exists(path.partition("@")[0])


def _is_on_workers(path: str, target: Target) -> bool:
    return any(Path(path.removeprefix(TFDS_PREFIX)).is_relative_to(folder) for folder in target.on_workers)


def _check_place(key: str, path: str, target: Target) -> None:
    if is_remote(path) and not re.match(rf"({TFDS_PREFIX})?gs://[^/]", path):
        raise UserError(f"{path} is neither a local path nor on gs://. Download it, or mount its storage.")
    is_shared = is_remote(path) or path == PYTHON_DOCS or _is_on_hub(key, path) or _is_on_workers(path, target)
    if target.elsewhere and not is_shared:
        form = "tfds:gs://BUCKET/NAME" if path.startswith(TFDS_PREFIX) else "gs://BUCKET/…"
        raise UserError(
            f"{key}={path} is on this machine's disk, which the workers do not see. Copy it to a bucket and pass "
            f"{form}; or if they have such a folder themselves, name it with --on-workers=FOLDER."
        )


def _why_unseen(key: str, path: str, target: Target) -> str | None:
    if _is_on_workers(path, target):
        return f"only the workers have {path}"
    if target.offline and (is_remote(path) or _is_on_hub(key, path)):
        return f"{path} needs the network"
    if target.elsewhere and path.startswith(TFDS_PREFIX) and not importlib.util.find_spec(_MODULES["tfds"]):
        return f"{path} needs the `tfds` extra here too"
    return None


def _extras(paths: Sequence[str], target: Target) -> list[str]:
    needs = {"gcs": [path for path in paths if is_remote(path)]}
    needs["tfds"] = [path for path in paths if path.startswith(TFDS_PREFIX)]
    for extra, own in needs.items():
        if own and not target.elsewhere and not importlib.util.find_spec(_MODULES[extra]):
            raise UserError(f"{own[0]} needs the `{extra}` extra. Run `uv sync --extra {extra}` in the checkout.")
    return [extra for extra, own in needs.items() if own]


def _check_writable(workdir: Path) -> None:
    """Leaves nothing behind, not even the folder."""
    folder = workdir if is_remote(workdir) else next(own for own in (workdir, *workdir.parents) if own.exists())
    probe = folder / f".check-{uuid.uuid4().hex}"
    try:
        write_bytes(probe, b"")
        probe.unlink(missing_ok=True)
    except ServiceError:
        raise
    except Exception as error:  # in a bucket, gcsfs has errors of its own
        raise UserError(
            f"The work directory {workdir} cannot be written ({first_line(error)}). "
            "Check its permissions, or pass another --workdir."
        ) from None
