"""Short pre-training runs that are scored on one set of held-out rows and masks, whatever they train with."""

import functools
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.common import make_run
from jbert.distributed import memory
from jbert.distributed.feed import place, prefetched
from jbert.export.folder import export
from jbert.loading.weights import Weights
from jbert.runs.run import Run
from jbert.storage.files import read_json, write_json
from jbert.training.phases import Phase
from jbert.types import Batch, Params, add_stats, means

_POINTS = 10  # on each curve


class Point(NamedTuple):
    step: int
    seconds: float  # of compiling and training, without evaluation
    loss: float


class Trial(NamedTuple):
    config: str
    settings: dict[str, Any]
    second_half: dict[str, Any] | None = None  # further settings, for a schedule that no config can express


class Trials:
    """A run is kept in `results` under its label, as a curve and an exported model, and is not repeated."""

    def __init__(self, corpus: str, results: Path) -> None:
        self._data, self._results = {"data.train": corpus}, results
        results.mkdir(parents=True, exist_ok=True)
        memory.reuse_freed_memory()  # as the commands do

    def model(self, label: str) -> Path:
        return self._results / label

    def curve(self, label: str, trial: Trial) -> list[Point]:
        if not (path := self._results / f"{label}.json").exists():
            run = later = make_run(trial.config, self._data | trial.settings)
            if trial.second_half:
                later = make_run(trial.config, self._data | trial.settings | trial.second_half)
            write_json(path, self._train(run, later, self.model(label)))
        return [Point(*point) for point in read_json(path)]

    @functools.cached_property
    def _held_out(self) -> list[Batch]:
        """`tiny`'s own: sentence pairs, with 15% of their tokens masked."""
        run = make_run("tiny", self._data)
        (batches,) = run.dataset.stages[0].evaluate.batches(run.trainer).values()
        return [batch._replace(target_positions={"mlm": batch.target_positions["mlm"]}) for batch in batches]

    def _loss(self, run: Run, params: Params) -> float:
        stats = (run.trainer.evaluate(params, batch) for batch in self._held_out)
        return means(functools.reduce(add_stats, stats, {}))["mlm_loss"]

    def _train(self, run: Run, later: Run, output: Path) -> list[Point]:
        trainer, config, started = run.trainer, run.config, time.perf_counter()
        steps, state, stop_votes = (
            run.compiler.compile_stages(run.dataset.stages)[0],
            trainer.init(),
            trainer.stop_votes(False),
        )
        points, scored = [], set(np.linspace(0, config.train.last_step, _POINTS + 1).round())

        def score(step: int) -> None:
            nonlocal started
            jax.block_until_ready(state)
            seconds = time.perf_counter() - started
            points.append(Point(step, seconds, self._loss(run, state.params)))
            started = time.perf_counter() - seconds

        def batch_at(step: int) -> tuple[Phase, Batch]:
            phase, read, _ = next(stage for stage in run.dataset.stages if step < stage.phase.stop)
            return phase, place(trainer.mesh, read, phase.rows(step))

        score(0)
        for step, (phase, batch) in enumerate(prefetched(batch_at, range(config.train.last_step)), 1):
            if later is not run and step == config.train.last_step // 2 + 1:
                steps, _ = later.compiler.compile_stages(later.dataset.stages)
            state, _ = steps[phase].compiled(state, batch, stop_votes, trainer.frozen)
            if step in scored:
                score(step)
        params = jax.device_get(state.params)
        export(Weights(output.name, run.task.network, params, run.task.tokenizer, config.finetune, 0), output, "hf")
        return points
