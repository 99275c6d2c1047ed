"""Train a config in a work directory, from wherever that left off."""

import contextlib
import dataclasses
import importlib.metadata
from pathlib import Path
from typing import NamedTuple

import jax

from jbert import sharding
from jbert.api import finetuning, narration, pretraining
from jbert.api.corpora import Inputs, choose_tokenizer, find_inputs, open_corpora
from jbert.api.devices import checked_mesh, keep_compiled_steps
from jbert.api.origin import Origin, with_shape
from jbert.api.run import Run, check_family
from jbert.api.splits import Splits, read_splits
from jbert.config import Config
from jbert.config.convert import flatten
from jbert.errors import StoppedError
from jbert.progress import Progress
from jbert.tasks import TASKS
from jbert.training import hosts
from jbert.training.checkpoints import Checkpoints
from jbert.training.loop import Loop
from jbert.training.memory import advice_on_exhaustion
from jbert.training.profiler import Profiler
from jbert.training.records import Line, Records
from jbert.training.workdir import Workdir
from jbert.types import Params, TrainState

_PATHS = ("data.train", "data.eval", "data.tokenizer")  # what they lead to is compared instead


class Result(NamedTuple):
    run: Run
    params: Params  # of the last step, in host memory
    lines: list[Line]  # on the first host


def fit(config: Config, path: Path) -> Result:
    workdir, origin = Workdir(path), Origin(config)
    with hosts.ending_together(), advice_on_exhaustion():
        _check_same_config(config)
        task = config.finetune.task
        inputs = read_splits(TASKS[task], config.data) if task else find_inputs(config)
        with workdir.claim():
            keep_compiled_steps(path)
            run = _assemble(config, inputs, workdir, origin)
            data = {
                "tokenizer": run.tokenizer.fingerprint,
                "training": run.training_data,
                "held out": run.held_out_data,
            }
            hosts.require_same("data", data, "Give every host the same files or token store.")
            workdir.begin(run.config, run.tokenizer, run.training_data, run.summary)
            with Checkpoints(workdir.checkpoints, config.train.keep_checkpoints) as checkpoints:
                state, lines = _train(run, workdir, checkpoints, origin)
        hosts.gather(None)  # a launcher may end all hosts once one has left
        step = int(state.step)
        if step == run.config.train.steps:
            return Result(run, sharding.to_host(state.params), lines)
    raise StoppedError(f"Stopped and saved at step {step:,}. The same command resumes.")


def _check_same_config(config: Config) -> None:
    facts = {key: value for key, value in flatten(dataclasses.asdict(config)).items() if key not in _PATHS}
    facts |= {package: importlib.metadata.version(package) for package in ("jbert", "jax")}
    hosts.require_same("config", facts | {"devices": jax.local_device_count()}, "Start the same command on every host.")


def _assemble(config: Config, inputs: Inputs | Splits, workdir: Workdir, origin: Origin) -> Run:
    """What is quick to check comes before what may take hours. A resumed run does not load `init` again."""
    before, tokenizer = workdir.config() if workdir.has_checkpoint else None, None
    if before and (before.source, before.data.tokenizer) == (config.source, config.data.tokenizer):
        config, tokenizer = with_shape(config, before.model) if config.source else config, workdir.tokenizer()
    elif config.source:
        config, tokenizer = with_shape(config, origin.weights.network.config), origin.tokenizer()
    check_family(config)
    kernels = workdir.kernels(_hardware())

    if isinstance(inputs, Splits):
        assert tokenizer
        run = finetuning.assemble(config, inputs, tokenizer, checked_mesh(config, tokenizer.size), kernels)
        workdir.check_config(run.config)
        return run
    checked_mesh(config)
    workdir.check_config(config)
    corpora = open_corpora(config, inputs, tokenizer or choose_tokenizer(config, inputs))
    return pretraining.assemble(config, corpora, checked_mesh(config, corpora.tokenizer.size), origin.teacher, kernels)


def _hardware() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def _train(run: Run, workdir: Workdir, checkpoints: Checkpoints, origin: Origin) -> tuple[TrainState, list[Line]]:
    config, trainer, step = run.config, run.trainer, checkpoints.resume_step()
    narration.summarize(run, workdir.path, step)
    supplied = {} if step else origin.params(config, trainer.state_shapes.params, run.tokenizer)
    stages = [stage for stage in run.stages if stage.phase.stop > step]
    steps, kernels = run.compiler.compile_stages(stages)
    if hosts.is_first() and stages:
        workdir.record_kernels(_hardware(), kernels)
    state = checkpoints.restore(step, trainer.state_shapes) if step else trainer.init(supplied)
    hosts.gather(None)  # one may have compiled for minutes longer, and a first collective does not wait that long

    reports = Loop(trainer, config.train, checkpoints, config.finetune.metric).run(state, stages, steps)
    if not hosts.is_first():
        for report in reports:
            state = report.state
        return state, []
    with (
        contextlib.closing(reports),
        Records(workdir.path, step) as records,
        Profiler(records.board_folder, config.train.profile_step) as profiler,
        Progress("Training", config.train.last_step, step) as progress,
    ):
        narrator = narration.Narrator(config, progress)
        profiler.after_step(step, state)
        for report in reports:
            state = report.state
            narrator.tell(report)
            if report.line:
                records.write(report.line)
            if report.saves:
                records.flush()
            profiler.after_step(report.step, state)
    return state, records.lines
