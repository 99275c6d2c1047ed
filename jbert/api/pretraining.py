"""Assemble a pre-training run from its config and corpora."""

import dataclasses
import logging
import zlib
from collections.abc import Mapping

import numpy as np
from jax.sharding import Mesh

from jbert.api.corpora import Corpora
from jbert.api.held_out import HeldOut
from jbert.api.run import Run, checked_compiler
from jbert.api.teacher import digest, teacher_part
from jbert.api.weights import Weights
from jbert.config import Config, ModelConfig
from jbert.config.sections import Kernel
from jbert.data.mixing import MixedRows
from jbert.data.packing import PackedRows
from jbert.tasks.objectives import objective
from jbert.tasks.pretrain import PretrainTask, without_global_tokens
from jbert.training.loop import Stage
from jbert.training.phases import Phase, plan_phases

log = logging.getLogger(__name__)

_HIGH_UNKNOWN_RATE = 0.01
_DIGESTED_TOKENS = 2**22


@dataclasses.dataclass(frozen=True)
class PretrainingRun(Run):
    corpora: Corpora
    task: PretrainTask


def assemble(
    config: Config,
    corpora: Corpora,
    mesh: Mesh,
    teacher: Weights | None = None,
    earlier_kernels: Mapping[int, Kernel] | None = None,
) -> PretrainingRun:
    phases, tokenizer = plan_phases(config.train), corpora.tokenizer

    def make_task(model: ModelConfig) -> PretrainTask:
        task = objective(model, config.pretrain, tokenizer, teacher_part(teacher, config, model, tokenizer))
        if config.pretrain.unigram_bias:
            task.first_bias = corpora.log_frequencies()
        return task

    trained = dataclasses.replace(config, model=without_global_tokens(config.model))
    compiler = checked_compiler(trained, make_task, tokenizer.size, mesh, phases, earlier_kernels or {})
    task = compiler.trainer.task
    assert isinstance(task, PretrainTask)

    stages = []
    for phase_number, phase in enumerate(phases):
        sources = [
            PackedRows(part.corpus, tokenizer, config.pretrain, phase.seq_len, (config.seed, phase_number, index))
            for index, part in enumerate(corpora.train)
        ]
        rows = MixedRows(sources, [part.weight for part in corpora.train])
        stages.append(Stage(phase, rows, HeldOut(corpora, config, phase)))
    for part in corpora.train:
        if (rate := part.counts[tokenizer.unk_id] / np.sum(part.counts)) > _HIGH_UNKNOWN_RATE:
            fix = "Start from a model" if config.source else "Pass --config.data.tokenizer=None to learn one"
            log.warning(f"{rate:.1%} of {part.name} is [UNK] under this vocabulary. {fix} that fits the text.")
    return PretrainingRun(
        config=config,
        tokenizer=tokenizer,
        network=task.network,
        compiler=compiler,
        stages=stages,
        summary=[("objective", task.describe()), *_summary(corpora, phases)],
        training_data=[part.identity for part in corpora.train] + ([digest(teacher)] if teacher else []),
        held_out_data=[
            f"{len(corpus.ids)}:{zlib.crc32(corpus.ids[:_DIGESTED_TOKENS].tobytes()):08x}"
            for _, corpus in corpora.held_out.values()
        ],
        corpora=corpora,
        task=task,
    )


def _summary(corpora: Corpora, phases: list[Phase]) -> list[tuple[str, str]]:
    rows = []
    for start, stop, seq_len, batch_size in phases:
        rows.append(("steps", f"{start + 1:,} to {stop:,} with batches of {batch_size:,} x {seq_len}"))
    tokens = sum(phase.steps * phase.batch_size * phase.seq_len for phase in phases)
    rows.append(("tokens", f"{tokens:,} in the whole run"))
    for part in corpora.train:
        epochs = tokens * part.weight / sum(other.weight for other in corpora.train) / len(part.corpus.ids)
        digits = ",.0f" if epochs >= 100 else ".3g"
        size = f"{len(part.corpus.ids):,} tokens in {part.corpus.document_count:,} documents"
        rows.append(("corpus", f"{part.name}: {size}, about {epochs:{digits}} epochs"))
    for name, (_, corpus) in corpora.held_out.items():
        rows.append(("held out", f"{name}: {len(corpus.ids):,} tokens in {corpus.document_count:,} documents"))
    return rows
