"""Compile a config's real train step for hardware that is not here, to see if it fits and what it will cost."""

import dataclasses
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jbert import sharding
from jbert.config import Config, ModelConfig
from jbert.config.sections import PUBLISHED_VOCABULARY, PUBLISHED_VOCABULARY_SIZE
from jbert.data.corpus.store import MANIFEST, Corpus
from jbert.data.rows.corpus_rows import corpus_rows
from jbert.data.rows.pair_rows import pair_batch
from jbert.data.sources.find import TFDS_PREFIX
from jbert.distributed import memory
from jbert.distributed.hardware import BUSY_TOKENS, GIB
from jbert.distributed.mesh import describe_mesh
from jbert.distributed.topologies import Topology, find_topology
from jbert.errors import UserError
from jbert.runs.compiler import StepCompiler
from jbert.runs.cost_model import step_seconds
from jbert.runs.devices import idle_chips_warning, mesh_for
from jbert.runs.hlo import collectives
from jbert.runs.kernel_choice import KernelChoice, choose_kernel, wants_fused_norm
from jbert.runs.measurements import Measurement, nearest, read_measurements
from jbert.runs.run import check_family, setup_on
from jbert.runs.starting_point import StartingPoint
from jbert.storage.files import read_json, to_path, write_bytes
from jbert.tasks import task_of
from jbert.tokenizer import Tokenizer, load_tokenizer
from jbert.tokenizer.markers import SPECIAL_TOKENS
from jbert.tokenizer.tokenizer import wordpiece_backend
from jbert.training.phases import Phase, check_batch_sizes, plan_phases
from jbert.training.step import Trainer
from jbert.types import Batch

ASSUMED_UTILIZATION = 0.35
_TRIALS = 5  # compilations that the search for the largest batch may take
_CLOSE_ENOUGH = 1.05


class Speed(NamedTuple):
    """What the user knows of the chips' speed, if anything."""

    utilization: float | None = None  # the share of the peak
    benchmark: Path | None = None  # a report of `jbert benchmark`


def plan(
    config: Config,
    name: str,
    slices: int,
    speed: Speed,
    search: bool,
    hlo_folder: Path | None = None,
    chosen: Collection[str] = (),
) -> dict[str, Any]:
    if config.finetune.task:
        raise UserError("A fine-tuning step takes its shape from the examples. Pass a pre-training config.")
    topology, phases = find_topology(name, slices), plan_phases(config.train)
    measurements = read_measurements(speed.benchmark, topology.chip) if speed.benchmark else []
    start, utilization = StartingPoint(config, chosen), speed.utilization
    config, tokenizer = start.shape_and_tokenizer()
    task_type = task_of(config)
    tokenizer = task_type.checked_tokenizer(config, tokenizer or _tokenizer(config))
    check_family(task_type, config)
    mesh = mesh_for(config, topology.devices, topology.capacity, tokenizer.size)
    check_batch_sizes(config.train, sharding.row_shards(mesh))
    task = task_type.from_config(config, setup_on(mesh, config, tokenizer, start))
    model = config.model.with_shape_of(task.network.architecture)
    kernels = {phase: _kernel(model, topology.platform, phase.seq_len) for phase in phases}
    compiler = StepCompiler(config, task, mesh, topology.capacity, kernels)
    if hlo_folder:
        hlo_folder.mkdir(parents=True, exist_ok=True)

    reports = []
    for phase in phases:
        row = _any_row(config, tokenizer, phase.seq_len)
        report, hlo = _plan_phase(compiler, phase, row, search)
        if hlo_folder and hlo:
            write_bytes(hlo_folder / f"{phase.batch_size}x{phase.seq_len}.txt", hlo.encode())
        measured = nearest(measurements, model, phase.seq_len) if measurements else None
        reports.append(report | _time(compiler.trainer, model, topology, phase, row, hlo, utilization, measured))
    hours = sum(report["hours"] for report in reports)
    return {
        "devices": describe_mesh(mesh),
        "chips": mesh.size,
        "mesh": dict(mesh.shape),
        "attention": "; ".join(dict.fromkeys(report["attention"] for report in reports)),
        "vocab_size": tokenizer.size,
        "capacity_gib": topology.capacity / GIB,
        "fits": all(report["fits"] for report in reports),
        "phases": reports,
        "utilization": utilization or sum(report["utilization"] * report["hours"] for report in reports) / hours,
        "hours": hours,
        "chip_hours": hours * mesh.size,
        "warning": idle_chips_warning(mesh, phases),
    }


def _any_row(config: Config, tokenizer: Tokenizer, seq_len: int) -> Batch:
    if config.task == "seq2seq":
        return pair_batch([[]], (seq_len, seq_len), 0)
    one_sentence = Corpus(np.zeros(8, np.int32), np.array([0, 8]), np.array([0, 1]))
    return corpus_rows(config, one_sentence, tokenizer, seq_len, (0,))(np.arange(1))


def _kernel(model: ModelConfig, platform: str, seq_len: int) -> KernelChoice:
    choice = choose_kernel(model, platform, seq_len)
    if choice.ranked[0] == "cudnn":
        choice = KernelChoice(["pallas_gpu", "xla"], "pallas_gpu in place of cudnn, which needs a GPU to plan its work")
    return choice._replace(fused_norm=wants_fused_norm(model, platform))


def _plan_phase(compiler: StepCompiler, phase: Phase, row: Batch, search: bool) -> tuple[dict[str, Any], str | None]:
    """The phase's report, and its optimised HLO."""

    def needs(step: jax.stages.Compiled | None) -> float:
        return memory.bytes_needed(step) if step else math.inf

    (chosen, step), choice, largest = compiler.compile_phase(phase, row), compiler.kernels[phase], None
    if search:
        unit = sharding.row_shards(compiler.trainer.mesh) * chosen.micro_batches
        tried = {phase.batch_size // unit: needs(step)}
        largest = unit * largest_that_fits(
            lambda rows: needs(compiler.compile(chosen, row, rows * unit)), tried, compiler.capacity
        )
    hlo = step.as_text() if step else None
    return {
        "steps": phase.steps,
        "batch_size": phase.batch_size,
        "seq_len": phase.seq_len,
        **dataclasses.asdict(chosen.compute),
        "micro_batches": chosen.micro_batches,
        "attention": choice.account if chosen.compute.attention == choice.ranked[0] else chosen.compute.attention,
        "fits": needs(step) <= compiler.capacity,
        "memory_gib": needs(step) / GIB if step else None,
        "largest_batch_size": largest,
        "collectives": collectives(hlo) if hlo else None,
    }, hlo


def _time(
    trainer: Trainer,
    model: ModelConfig,
    topology: Topology,
    phase: Phase,
    row: Batch,
    hlo: str | None,
    utilization: float | None,
    measured: Measurement | None,
) -> dict[str, Any]:
    """Estimate the phase's time from a given utilization, a measurement, the cost model or else an assumption."""
    mesh, breakdown = trainer.mesh, None
    tokens = phase.batch_size * sum(stream.ids.size for stream in row.streams.values())
    at_peak = trainer.task.flops_per_token(phase.seq_len) * tokens / (topology.chip.teraflops * 1e12 * mesh.size)
    modelled, busy_share = hlo and step_seconds(hlo, mesh, model, phase), tokens / mesh.size / BUSY_TOKENS
    if utilization:
        source = "given"
    elif modelled and measured and measured.modelled_mfu:
        breakdown = {part: seconds * measured.modelled_mfu / measured.mfu for part, seconds in modelled.items()}
        source, utilization = "calibrated", at_peak / sum(breakdown.values())
    elif measured:
        source, utilization = "measured", min(measured.mfu, busy_share)
    elif modelled:
        breakdown = modelled
        source, utilization = "cost model", at_peak / sum(breakdown.values())
    else:
        source, utilization = "assumed", min(ASSUMED_UTILIZATION, busy_share)
    return {
        "utilization": utilization,
        "utilization_source": source,
        "step_seconds": at_peak / utilization,
        "modelled_seconds": breakdown,
        "hours": phase.steps * at_peak / utilization / 3600,
    }


def largest_that_fits(needs: Callable[[int], float], tried: dict[int, float], capacity: int) -> int:
    """The most rows on each device that were seen to fit. Memory grows about linearly, which guides the guesses."""
    while True:
        fitting = sorted(rows for rows, size in tried.items() if size <= capacity)
        most = max(fitting, default=0)
        fewest_too_many = min((rows for rows in tried if rows > most), default=math.inf)
        if len(fitting) > 1 and tried[most] > tried[fitting[-2]]:
            slope = (tried[most] - tried[fitting[-2]]) / (most - fitting[-2])
            guess = most + int((capacity - tried[most]) / slope)
        else:
            guess = max(int(most * capacity / tried[most]), 2 * most) if most else 1
        if guess >= fewest_too_many:
            guess = int(most + fewest_too_many) // 2
        if guess <= _CLOSE_ENOUGH * most or len(tried) > _TRIALS:
            return most
        tried[guess] = needs(guess)


def _tokenizer(config: Config) -> Tokenizer:
    """Only the vocabulary's size bears on the step, so nothing is downloaded or learnt where that is known."""
    if config.data.tokenizer not in (None, PUBLISHED_VOCABULARY):
        return load_tokenizer(str(config.data.tokenizer))
    size = PUBLISHED_VOCABULARY_SIZE if config.data.tokenizer else config.vocab.size
    for path in () if config.data.tokenizer else config.data.train:
        if not path.startswith(TFDS_PREFIX) and (manifest := to_path(path) / MANIFEST).is_file():
            size = read_json(manifest)["vocab_size"]
    pieces = [*SPECIAL_TOKENS.values(), *map(str, range(len(SPECIAL_TOKENS), size))]
    return Tokenizer(wordpiece_backend(pieces, None, None), "a stand-in")
