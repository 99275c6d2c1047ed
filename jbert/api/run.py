"""A run that is ready to train, whatever its task."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from jax.sharding import Mesh

from jbert import sharding
from jbert.api.attention import checked_kernel
from jbert.api.compute import StepCompiler
from jbert.api.devices import smallest_capacity
from jbert.config import Config, ModelConfig
from jbert.config.sections import Kernel
from jbert.families import family_of
from jbert.model.network import Network
from jbert.tasks.objectives import heads_of
from jbert.tokenizer import Tokenizer
from jbert.training.loop import Stage
from jbert.training.phases import Phase
from jbert.training.step import Trainer
from jbert.types import Task


@dataclasses.dataclass(frozen=True)
class Run:
    config: Config  # with all that it left open filled in, but for the platform's defaults
    tokenizer: Tokenizer
    network: Network
    compiler: StepCompiler
    stages: list[Stage]
    summary: list[tuple[str, str]]  # of the objective and the data
    training_data: list[str]  # digests, which a resumed run must match
    held_out_data: list[str]  # digests, which hosts must agree on

    @property
    def trainer(self) -> Trainer:
        return self.compiler.trainer


def check_family(config: Config) -> None:
    """Refuse now a model that could not be exported at the end."""
    family = family_of(config.model)
    for head in [config.finetune.task] if config.finetune.task else heads_of(config.pretrain):
        family.require_head(head)


def checked_compiler(
    config: Config,
    make_task: Callable[[ModelConfig], Task],
    vocab_size: int,
    mesh: Mesh,
    phases: Sequence[Phase],
    earlier_kernels: Mapping[int, Kernel],
) -> StepCompiler:
    """With kernels that have passed their check on these devices."""
    precision = config.model.precision or sharding.default_precision(mesh.devices.flat[0].platform)
    model, by_length = dataclasses.replace(config.model, precision=precision), {}
    for _, _, seq_len, rows in phases:
        if seq_len not in by_length:
            by_length[seq_len] = checked_kernel(model, mesh, rows, seq_len, earlier_kernels.get(seq_len))
    kernels = {phase: by_length[phase.seq_len] for phase in phases}
    return StepCompiler(config, make_task, vocab_size, mesh, smallest_capacity(), kernels)
