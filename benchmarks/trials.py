"""Short pre-training runs of a given compute, all scored on the same held-out paragraphs and masks."""

import gzip
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self
from unittest import mock

import jax
import numpy as np

from benchmarks.common import make_run
from jbert.config import MlmConfig
from jbert.data.rows.masking import Masker
from jbert.distributed import memory
from jbert.distributed.mesh import place
from jbert.runs.run import Run
from jbert.runs.summary import flops_until
from jbert.storage.files import read_json, write_json
from jbert.tokenizer import Tokenizer
from jbert.training.held_out import summed_stats
from jbert.types import TEXT, Batch, Params, Tokens, means

VOCABULARY, LENGTH = 2_048, 128
_HELD_OUT_ROWS, _SHORTEST_PARAGRAPH = 1_024, 8  # of each half; in words
_AVERAGED_EVERY = 10


class Trial(NamedTuple):
    config: str
    settings: dict[str, Any]
    teraflops: float
    # What follows is for ideas that no config can express.
    ending: tuple[float, dict[str, Any]] | None = None  # a share of the steps, and further settings for those
    detection_share: float = 0  # of the compute, for replaced-token detection first
    averaged_share: float = 0  # of the steps, whose weights are averaged
    zero_outputs: bool = False


class Outcome(NamedTuple):
    teraflops: float
    steps: int
    tuning_loss: float
    reported_loss: float
    training_losses: list[float]


class Trials:
    """Runs one trial on each core. An outcome is kept in `results` under its label, and is not repeated."""

    def __init__(self, corpus: Path, results: Path) -> None:
        files = sorted(path for path in corpus.glob("wiki_*.gz"))
        held_out = files[5::11]
        self._halves = held_out[0::2], held_out[1::2]
        self._results, self._store = results, results / "store"
        if not self._store.exists():
            inputs = "--input=" + ",".join(str(path) for path in files if path not in held_out)
            _jbert("vocab", inputs, f"--size={VOCABULARY}", "--cased", f"--output={results / 'vocab'}")
            _jbert("prepare", inputs, f"--tokenizer={results / 'vocab'}", f"--output={self._store}")
        context, cores = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
        free = context.Queue()
        for core in cores:
            free.put(core)
        self._pool = ProcessPoolExecutor(len(cores), context, _take_core, (free,))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, label: str, trial: Trial) -> Future[Outcome]:
        return self._pool.submit(_outcome, trial, self._store, self._halves, self._results / f"{label}.json")


def _jbert(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "jbert", *arguments], check=True)


def _take_core(free: "multiprocessing.Queue[int]") -> None:
    os.sched_setaffinity(0, {free.get()})  # so small a model gains little from a second
    memory.reuse_freed_memory()


def _outcome(trial: Trial, store: Path, halves: tuple[list[Path], list[Path]], path: Path) -> Outcome:
    if not path.exists():
        settings, supplied, spent = trial.settings | {"data.train": str(store), "data.tokenizer": None}, None, 0.0
        if trial.detection_share:
            with mock.patch("jbert.runs.run.check_family"):  # no ModernBERT exports with this head, and none need
                # A ModernBERT cannot share its embeddings with a narrower generator.
                first = _run_of(trial, settings | {"pretrain.generator_size": 1}, trial.detection_share)
            supplied, spent = {"encoder": _train(trial, first, first, None)[0]["encoder"]}, _teraflops(first)
        run = later = _run_of(trial, settings, 1 - trial.detection_share)
        if trial.ending:
            later = make_run(trial.config, settings | {"train.steps": run.config.train.steps} | trial.ending[1])
        params, losses = _train(trial, run, later, supplied)
        scores = [
            means(summed_stats(run.trainer, params, _paragraphs(tuple(half), run.task.tokenizer)))["mlm_loss"]
            for half in halves
        ]
        write_json(path, Outcome(spent + _teraflops(run), len(losses), *scores, losses))
        jax.clear_caches()
    return Outcome(*read_json(path))


def _run_of(trial: Trial, settings: dict[str, Any], share: float) -> Run:
    """With as many steps as that share of the trial's compute allows."""
    per_step = _teraflops(make_run(trial.config, settings | {"train.steps": 1_000})) / 1_000
    return make_run(trial.config, settings | {"train.steps": round(share * trial.teraflops / per_step)})


def _teraflops(run: Run) -> float:
    """Of the model's products and of Muon's, which are no small part where the batch is small."""
    steps = run.config.train.last_step
    matrices = [
        sorted(leaf.shape)
        for path, leaf in jax.tree.leaves_with_path(run.trainer.state_shapes.params)
        if run.config.optimizer.name == "muon" and leaf.ndim == 2 and jax.tree_util.DictKey("layers") in path
    ]
    muon = sum(5 * (4 * short**2 * long + 2 * short**3) for short, long in matrices)
    return (flops_until(run, steps) + muon * steps) / 1e12


def _train(trial: Trial, run: Run, later: Run, supplied: Params | None) -> tuple[Params, list[float]]:
    state, votes, last = run.trainer.init(supplied), run.trainer.stop_votes(False), run.config.train.last_step
    if trial.zero_outputs:
        state = state._replace(params=jax.tree.map_with_path(_zero_if_output, state.params))
    switch = round(last * (1 - trial.ending[0])) if trial.ending else last
    state, losses, kept = run.trainer.vectors.join(state), [], []
    for own, steps in ((run, range(switch)), (later, range(switch, last))):
        compiled = own.compiler.compile_stages(own.dataset.stage_data)[0] if steps else {}
        for step in steps:
            stage, rows, _ = next(stage for stage in own.dataset.stage_data if step < stage.stage.stop)
            batch = place(own.trainer.mesh, rows, stage.rows(step))
            state, output = compiled[stage].compiled(state, batch, votes, own.trainer.frozen)
            losses.append(round(means(jax.device_get(output.stats))["mlm_loss"], 4))
            if step + 1 >= last * (1 - trial.averaged_share) and (last - 1 - step) % _AVERAGED_EVERY == 0:
                kept.append(jax.tree.map(np.array, run.trainer.vectors.split(state.params)))
    return jax.tree.map(lambda *values: np.mean(values, axis=0), *kept), losses


def _zero_if_output(path: tuple[Any, ...], value: jax.Array) -> jax.Array:
    is_output = jax.tree_util.keystr(path).endswith(("['output']['kernel']", "['contract']['kernel']"))
    return value * 0 if is_output else value


def _paragraphs(files: tuple[Path, ...], tokenizer: Tokenizer) -> Iterator[Batch]:
    """One to a row, cut at its end, with 15% of the tokens chosen and 80/10/10."""
    ids = _paragraph_ids(files, tokenizer)
    real = (ids != tokenizer.special.pad).astype(np.int32)
    rows = Batch({TEXT: Tokens(ids, np.zeros_like(ids), np.arange(LENGTH, dtype=np.int32) * real, real)}, {}, {}, {})
    masked = jax.device_get(jax.jit(Masker(MlmConfig(), tokenizer))(rows, jax.random.key(0)))
    return (masked.take(slice(start, start + 32)) for start in range(0, len(ids), 32))


def _paragraph_ids(files: tuple[Path, ...], tokenizer: Tokenizer) -> np.ndarray:
    lines = [line for file in files for line in gzip.decompress(file.read_bytes()).decode().splitlines()]
    texts = [line for line in lines if len(line.split()) >= _SHORTEST_PARAGRAPH and not line.startswith("<doc ")]
    chosen = np.random.default_rng(0).choice(len(texts), _HELD_OUT_ROWS, replace=False)
    return tokenizer.encode_batch([texts[index] for index in chosen], max_length=LENGTH)["input_ids"]
