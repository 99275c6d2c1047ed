"""Train a config in a work directory, from wherever that left off."""

from pathlib import Path
from typing import NamedTuple

from jbert.api import narration
from jbert.api.corpora import Inputs, choose_tokenizer, open_corpora
from jbert.api.run import Run, assemble, checked_mesh
from jbert.config import Config
from jbert.progress import Progress
from jbert.training.checkpoints import Checkpoints
from jbert.training.loop import Loop, compile_steps
from jbert.training.memory import advice_on_exhaustion
from jbert.training.records import Line, Records
from jbert.training.workdir import Workdir
from jbert.types import TrainState


class Result(NamedTuple):
    run: Run
    state: TrainState
    lines: list[Line]


def fit(config: Config, inputs: Inputs, path: Path) -> Result:
    mesh, workdir = checked_mesh(config), Workdir(path)
    with workdir.claim(), advice_on_exhaustion():
        workdir.check_config(config)
        # A resumed run needs neither the hub nor another pass to learn its vocabulary.
        keeps_tokenizer = workdir.has_checkpoint and workdir.config().data.tokenizer == config.data.tokenizer
        tokenizer = workdir.tokenizer() if keeps_tokenizer else choose_tokenizer(config, inputs)
        corpora = open_corpora(config, inputs, tokenizer)
        workdir.begin(config, tokenizer, [part.identity for part in corpora.train])
        with Checkpoints(workdir.checkpoints, config.train.keep_checkpoints) as checkpoints:
            return _train(assemble(config, corpora, mesh), workdir, checkpoints)


def _train(run: Run, workdir: Workdir, checkpoints: Checkpoints) -> Result:
    trainer, steps = run.trainer, run.config.train.steps
    step = max(checkpoints.steps(), default=0)
    narration.summarize(run, workdir.path, step)
    stages = [stage for stage in run.stages if stage.phase.stop > step]
    compiled = compile_steps(trainer, stages)
    state = checkpoints.restore(step, trainer.state_shapes) if step else trainer.init()

    with Records(workdir.path, step) as records, Progress("Training", steps, step) as progress:
        narrator = narration.Narrator(run.config, progress)
        for report in Loop(trainer, run.config.train, checkpoints).run(state, stages, compiled):
            state = report.state
            narrator.tell(report)
            if report.line:
                records.write(report.line)
                if report.step and "eval/mlm_loss" in report.line:
                    records.plot()
    return Result(run, state, records.lines)
