"""Held-out rows with fixed masks, and a model's metrics on them."""

import functools
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from jbert.config import Config
from jbert.data.corpus.corpora import Corpora
from jbert.data.rows.corpus_rows import corpus_rows
from jbert.distributed.feed import place
from jbert.training.phases import Phase
from jbert.training.step import Trainer
from jbert.types import Batch, Objective, Params, Stat, Stats, add_stats, means

# The run's seed plays no part, so that runs can be compared on the same text with the same masks.
ROWS_SEED, _MASK_SEED = (-1,), 0
MAX_ROWS = 16_384


def fixed_batches(task: Objective, rows: Batch, batch_size: int) -> Iterator[Batch]:
    # Rows of zeros are padding with no targets, which fills the last batch without touching any metric.
    padded = jax.tree.map(lambda array: np.pad(array, ((0, -rows.size % batch_size), (0, 0))), rows)
    padded = jax.device_get(jax.jit(task.prepare)(padded, jax.random.key(_MASK_SEED)))
    return (padded.take(slice(start, start + batch_size)) for start in range(0, rows.size, batch_size))


def summed_stats(trainer: Trainer, params: Params, batches: Iterable[Batch]) -> Stats:
    placed = (place(trainer.mesh, batch.take, np.arange(batch.size)) for batch in batches)
    # One at a time: programs that do not depend on each other may start their collectives in any order.
    return functools.reduce(add_stats, (jax.device_get(trainer.evaluate(params, batch)) for batch in placed), {})


class HeldOut:
    """Evaluates one phase's held-out rows, corpus by corpus."""

    def __init__(self, corpora: Corpora, config: Config, phase: Phase) -> None:
        self._corpora, self._config, self._phase = corpora, config, phase
        self._log_frequencies = corpora.log_frequencies(with_ends=config.task == "lm")
        self.batches = functools.cache(self._all_batches)

    def _all_batches(self, trainer: Trainer) -> dict[str, list[Batch]]:
        return {name: list(self._masked_batches(trainer, name)) for name in self._corpora.held_out}

    def __call__(self, trainer: Trainer, params: Params) -> dict[str, float]:
        metrics = {}
        for name, batches in self.batches(trainer).items():
            stats = [summed_stats(trainer, params, batches), *map(self._unigram, batches)]
            metrics[name] = means(functools.reduce(add_stats, stats, {}))

        # The overall metrics weigh each corpus as training does.
        overall: Stats = {}
        for name, (weight, *_) in self._corpora.held_out.items():
            overall = add_stats(overall, {key: Stat(weight * value, weight) for key, value in metrics[name].items()})
        line = {f"eval/{key}": value for key, value in means(overall).items()}
        if len(metrics) > 1:
            line |= {f"eval/{name}/{key}": value for name in metrics for key, value in metrics[name].items()}
        return line

    def _masked_batches(self, trainer: Trainer, name: str) -> Iterator[Batch]:
        (_, corpus, code), phase = self._corpora.held_out[name], self._phase
        rows = corpus_rows(self._config, corpus, self._corpora.tokenizer, phase.seq_len, ROWS_SEED, code)
        count = min(rows.rows_per_epoch, self._config.train.eval_batches * phase.batch_size, MAX_ROWS)
        return fixed_batches(trainer.task, rows(np.arange(count)), phase.batch_size // trainer.micro_batches)

    def _unigram(self, batch: Batch) -> Stats:
        (term,) = batch.weights.keys() & {"mlm", "lm", "plm", "seq2seq"}
        weights, losses = np.asarray(batch.weights[term]), -self._log_frequencies[batch.targets[term]]
        if term == "seq2seq":  # the sentinels and the end always come in one order, so they cost nothing
            losses = losses * self._corpora.tokenizer.is_ordinary[batch.targets[term]]
        return {"unigram_loss": Stat((losses * weights).sum(), weights.sum())}
