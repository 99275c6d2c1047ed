"""`train --check`: all that can be refused without the devices, so that nobody rents them to learn of a typo."""

import dataclasses
import importlib.util
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jbert.config import Config
from jbert.config.loading import ConfigFile, chosen_keys
from jbert.config.sections import PUBLISHED_VOCABULARY
from jbert.data.sources.file import PYTHON_DOCS
from jbert.data.sources.find import TFDS_PREFIX, find_files
from jbert.distributed.hardware import CHIPS, GIB
from jbert.distributed.mesh import mesh_sizes
from jbert.distributed.topologies import NamedDevice, named_devices
from jbert.errors import ServiceError, UserError, first_line
from jbert.loading.sources import load_weights
from jbert.runs.devices import mesh_config
from jbert.runs.run import check_family
from jbert.runs.settings import refuse_unused_keys
from jbert.runs.starting_point import StartingPoint
from jbert.runs.stored_config import config_for, with_findings
from jbert.storage import hub
from jbert.storage.buckets import is_remote
from jbert.storage.files import to_path, write_bytes
from jbert.tasks import task_of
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

    config: Config  # as the flags gave it
    checked: list[str]
    left_out: list[str]
    extras: list[str]


def check_run(file: ConfigFile | None, overrides: Mapping[str, Any], workdir_name: str, target: Target) -> Findings:
    """The mistakes that cost no request come first."""
    devices = named_devices(target.topology, target.slices) if target.topology else []
    _check_place("--workdir", workdir_name, target)
    why_not_workdir = _why_unseen("--workdir", workdir_name, target)
    if file is None and why_not_workdir:
        raise UserError(f"Without --config, the run's own is checked, and {why_not_workdir}. Pass --config.")
    given = file.config if file else config_for(to_path(workdir_name), None, overrides)[0]
    paths = list(_paths(given))
    for key, path in paths:
        _check_place(key, path, target)
    extras = _extras([workdir_name, *(path for _, path in paths)], target)
    extras += [name for name in TRACKERS if getattr(given.train, name)]
    if not target.elsewhere:
        require_trackers(given.train)
    findings = Findings(given, ["the config's keys and values"], [], extras)
    unseen = {key: why for key, path in paths if (why := _why_unseen(key, path, target))}
    if file and not given.source:
        _check_model_and_batches(given, devices)

    workdir, config = None if why_not_workdir else Workdir(to_path(workdir_name)), given
    if workdir:
        workdir.check_is_ours()
        _check_writable(workdir.path)
        config = with_findings(config_for(workdir.path, file, overrides)[0], workdir)
        findings.checked.append("that the work directory can be written, by you")
    else:
        findings.left_out.append(f"the work directory: {why_not_workdir}")

    with hub.pinned(workdir.revisions() if workdir else {}):
        start = StartingPoint(config, file.chosen if file else chosen_keys(overrides), file and file.shipped)
        config = _check_models_and_data(config, start, workdir, unseen, target, findings)
    if not config.source or unseen.keys().isdisjoint(_MODEL_KEYS):
        _check_model_and_batches(config, devices)
    elif len(devices) <= config.train.batch_size:  # with fewer rows, it depends on the unknown model's heads
        _check_batches(config, devices)
    if devices:
        findings.checked.append(f"the batches, against {len(devices):,} device(s)")
    else:
        findings.left_out.append("the batches against the devices: --topology names those")
    findings.left_out.append("the devices' memory: `jbert plan` compiles the step")
    return findings


def _check_models_and_data(
    config: Config,
    start: StartingPoint,
    workdir: Workdir | None,
    unseen: Mapping[str, str],
    target: Target,
    findings: Findings,
) -> Config:
    for key, why in unseen.items():
        findings.left_out.append(f"{key}: {why}")
    has_models, tokenizer = unseen.keys().isdisjoint(_MODEL_KEYS), None
    if has_models:
        config, tokenizer = start.shape_and_tokenizer(workdir)
        refuse_unused_keys(config, start.shipped, workdir)
        if tokenizer:
            start.checked_teacher(config, tokenizer)
        start.recipe(config)
        if config.finetune.miner and not (workdir and workdir.has_checkpoint):  # which has the negatives
            load_weights(config.finetune.miner)
    if unseen.keys() - set(_MODEL_KEYS):
        for key, path in _paths(config):
            if key not in _MODEL_KEYS and not _why_unseen(key, path, target):
                find_files([path])
        return config
    task_type = task_of(config)
    data = task_type.find_data(config)
    if not has_models:
        data.check(dataclasses.replace(config, data=dataclasses.replace(config.data, tokenizer=None)), None)
        findings.checked.append("that the data is there and can be read")
        return config
    if tokenizer := data.check(config, tokenizer):
        tokenizer = task_type.checked_tokenizer(config, tokenizer)
        config = data.complete_config(config, tokenizer)
    findings.checked.append("that the data is there and can be read" + (", with this tokenizer" if tokenizer else ""))
    if workdir and workdir.has_run:
        workdir.check_config(config)
    return config


def _check_model_and_batches(config: Config, devices: Sequence[NamedDevice]) -> None:
    check_family(task_of(config), config)
    _check_batches(config, devices)


def _check_batches(config: Config, devices: Sequence[NamedDevice]) -> None:
    if devices:
        sizes = mesh_sizes(mesh_config(config, devices, _SMALLEST_MEMORY), len(devices))
        task_of(config).check_batches(config, sizes["data"] * sizes["fsdp"])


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
