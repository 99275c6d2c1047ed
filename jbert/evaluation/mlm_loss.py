"""A masked language model's loss on any text, with the rows and masks that a run's held-out loss has."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jbert import sharding
from jbert.config import DataConfig, FieldConfig, MlmConfig
from jbert.data.corpus.corpora import whole_corpus
from jbert.distributed.feed import place
from jbert.errors import UserError
from jbert.inference.placed import PlacedModel
from jbert.progress import Progress
from jbert.scoring.intervals import with_intervals
from jbert.tasks.base.losses import class_stats
from jbert.tasks.base.task import Setup
from jbert.tasks.mlm import Mlm
from jbert.training.held_out import MAX_ROWS, ROWS_SEED, fixed_batches
from jbert.types import Batch, Params

_SEQ_LEN = 128  # whatever a model was trained on, so that any two can be compared
_ROWS_ON_A_DEVICE = 8


def mlm_report(
    model: PlacedModel, paths: Sequence[str], fields: FieldConfig, seq_len: int | None, resamples: int
) -> dict[str, Any]:
    model.require_head("mlm", "be scored on masked text")
    architecture, tokenizer, config = model.network.architecture, model.tokenizer, MlmConfig(nsp=False)
    if not 16 <= (seq_len := seq_len or min(_SEQ_LEN, architecture.max_positions)) <= architecture.max_positions:
        raise UserError(f"--seq-len cannot be {seq_len}. Keep it from 16 to {architecture.max_positions:,}.")
    task = Mlm(config, Setup(architecture, tokenizer, seq_len, model.network.compute, model.network.vocab_size))
    corpus = whole_corpus(paths, tokenizer, DataConfig(**dataclasses.asdict(fields)))
    rows = task.rows(corpus, seq_len, ROWS_SEED)
    count, batch_size = min(rows.rows_per_epoch, MAX_ROWS), _ROWS_ON_A_DEVICE * model.mesh.size

    def sums(params: Params, batch: Batch) -> jax.Array:
        """For each row: its losses, its right answers and its targets."""
        stats = jax.vmap(class_stats)(task.logits(params, batch), batch)
        return jax.numpy.stack([stats["mlm_loss"].total, *stats["mlm_accuracy"]], axis=1)

    run, found = jax.jit(sharding.on_mesh(model.mesh, sums)), []
    with Progress("Scoring", count) as progress:
        for batch in fixed_batches(task, rows(np.arange(count)), batch_size):
            found.append(np.asarray(run(model.params, place(model.mesh, batch.take, np.arange(batch_size)))))
            progress.advance(batch_size, f"{count:,} rows")
    table = np.concatenate(found)[:count].astype(np.float64)

    def scores(numbers: np.ndarray) -> dict[str, float]:
        loss, right, targets = table[numbers].sum(axis=0).tolist()
        return {"mlm_loss": loss / max(targets, 1), "mlm_accuracy": right / max(targets, 1)}

    if not (targets := int(table[:, 2].sum())):
        raise UserError(f"{paths[0]} has no token that {model.name} knows, so none can be masked. Pass another text.")
    sizes = {"tokens": len(corpus.ids), "masked_tokens": targets, "seq_len": seq_len}
    return {**scores(np.arange(count)), **sizes, **with_intervals(scores, count, resamples)}
