"""Short pre-training runs of a given compute, each scored by the suite."""

import multiprocessing
import os
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax

from benchmarks.common import kept
from benchmarks.suite import Suite
from jbert.distributed import memory
from jbert.evaluation.language_scores import standard_loss
from jbert.inference.placed import PlacedModel
from jbert.loading.sources import load_weights
from jbert.runs import fairness
from jbert.runs.run import Run
from jbert.runs.seeds import Variant, train
from jbert.tasks.mlm import Mlm

FINE_TUNING_RATE = 1e-3  # the default for a narrow pre-norm encoder
_LENGTH = 128  # at which the held-out loss is taken


class Trial(NamedTuple):
    config: str
    settings: dict[str, Any]
    teraflops: float
    seed: int = 0  # of the pre-training and of the fine-tuning


class Outcome(NamedTuple):
    folder: Path
    steps: int
    loss: float | None  # if the model has an MLM head
    scores: dict[str, float]  # on the choosing rows


class Trials:
    """Runs one trial on each core. An outcome is kept in `results` under its label, and is not repeated."""

    def __init__(self, data: Path, results: Path) -> None:
        self.suite, self._corpus, self._results = Suite(data, results / "suite"), data / "wikipedia", results
        context, cores = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
        free = context.Queue()
        for core in cores:
            free.put(core)
        self._pool = ProcessPoolExecutor(len(cores), context, _take_core, (free,))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, label: str, trial: Trial, fine_tuning_rate: float = FINE_TUNING_RATE) -> Future[Outcome]:
        folder = self._results / f"{label} seed {trial.seed}"
        return self._pool.submit(outcome, trial, self._corpus, self.suite, folder, fine_tuning_rate)


def _take_core(free: "multiprocessing.Queue[int]") -> None:
    os.sched_setaffinity(0, {free.get()})  # so small a model gains little from a second
    memory.reuse_freed_memory()


def outcome(trial: Trial, corpus: Path, suite: Suite, folder: Path, fine_tuning_rate: float) -> Outcome:
    model, tuned = folder / "pretrained", folder / f"tuned at {fine_tuning_rate:g}"
    steps, loss = kept(folder / "pretrained.json", partial(_pretrain, trial, corpus, model))
    return Outcome(tuned, steps, loss, suite.scores(str(model), tuned, trial.seed, fine_tuning_rate))


def _pretrain(trial: Trial, corpus: Path, workdir: Path) -> tuple[int, float | None]:
    few_evaluations = {"train.eval_every": 10**6, "train.eval_batches": 4, "train.save_every": 10**6}
    variant = Variant.from_file(trial.config, {"data.train": str(corpus), **few_evaluations, **trial.settings})
    run = fairness.opened(variant)
    model_flops, muon_flops = fairness.flops_by_steps(run), _muon_flops(run)
    steps = fairness.steps_for(round(trial.teraflops * 1e12), lambda steps: model_flops(steps) + muon_flops * steps)
    train(variant.with_keys({"train.steps": steps}), workdir, trial.seed)
    if "mlm" not in (weights := load_weights(workdir)).network.head_names:
        return steps, None
    return steps, standard_loss(PlacedModel(weights), Mlm, run.dataset.held_out_text, _LENGTH)


def _muon_flops(run: Run) -> int:
    """Return the FLOPs of Muon's matrix products in one step, which are no small part where the batch is small."""
    matrices = [
        sorted(leaf.shape)
        for path, leaf in jax.tree.leaves_with_path(run.trainer.state_shapes.params)
        if run.config.optimizer.name == "muon" and leaf.ndim == 2 and jax.tree_util.DictKey("layers") in path
    ]
    return sum(5 * (4 * short**2 * long + 2 * short**3) for short, long in matrices)
