"""Assemble a pre-training run from its config and corpora."""

from typing import NamedTuple

import jax
from jax.sharding import Mesh

from jbert import sharding
from jbert.api.corpora import Corpora
from jbert.api.held_out import HeldOut
from jbert.config import Config, ModelConfig
from jbert.data.mixing import MixedRows
from jbert.data.packing import PackedRows
from jbert.errors import UserError
from jbert.tasks.pretrain import PretrainTask
from jbert.training.loop import Stage
from jbert.training.optimizer import make_optimizer, make_schedule
from jbert.training.phases import check_batch_sizes, plan_phases
from jbert.training.step import Trainer


class Run(NamedTuple):
    config: Config
    model: ModelConfig  # with the platform's defaults filled in
    corpora: Corpora
    task: PretrainTask
    trainer: Trainer
    stages: list[Stage]


def checked_mesh(config: Config) -> Mesh:
    """The mesh, if this machine can run the config."""
    if config.train.require_accelerator and jax.default_backend() == "cpu":
        raise UserError(
            "train.require_accelerator is set, and JAX found only the CPU. Install the `cuda` or `tpu` extra and "
            "check that JAX_PLATFORMS does not exclude the device, or pass --config.train.require_accelerator=false."
        )
    if jax.process_count() > 1:
        raise UserError(f"JAX found {jax.process_count()} hosts, and jbert trains on one. Use a single-host machine.")
    mesh = sharding.make_mesh(config.mesh)
    check_batch_sizes(config.train, sharding.row_shards(mesh))
    return mesh


def assemble(config: Config, corpora: Corpora, mesh: Mesh) -> Run:
    model = sharding.with_platform_defaults(config.model, jax.default_backend())
    task = PretrainTask(model, config.pretrain, corpora.tokenizer)
    phases = plan_phases(config.train)
    optimizer, schedule = make_optimizer(config.optimizer), make_schedule(config.optimizer, phases)
    trainer = Trainer(task, optimizer, schedule, mesh, config.train.micro_batches, config.seed)

    stages = []
    for phase_number, phase in enumerate(phases):
        sources = [
            PackedRows(
                part.corpus, corpora.tokenizer, config.pretrain, phase.seq_len, (config.seed, phase_number, index)
            )
            for index, part in enumerate(corpora.train)
        ]
        rows = MixedRows(sources, [part.weight for part in corpora.train])
        stages.append(Stage(phase, rows, HeldOut(corpora, trainer, config, phase)))
    return Run(config, model, corpora, task, trainer, stages)
