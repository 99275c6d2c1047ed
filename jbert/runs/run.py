"""Turn a config into a run that is ready to train, whatever its task."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax.sharding import Mesh

from jbert import sharding
from jbert.config import Compute, Config
from jbert.distributed import watchdog
from jbert.distributed.mesh import platform_of
from jbert.errors import UserError
from jbert.families import family_of, keeps_pooling
from jbert.runs.compiler import StepCompiler
from jbert.runs.devices import checked_mesh, hardware_name, smallest_capacity
from jbert.runs.kernel_choice import checked_kernel, with_checked_norm
from jbert.runs.mining import Miner
from jbert.runs.settings import refuse_unused_keys
from jbert.runs.starting_point import StartingPoint
from jbert.tasks import task_of
from jbert.tasks.base.task import Dataset, Setup, Task, TaskData
from jbert.tokenizer import Tokenizer
from jbert.training.optimizer import CustomOptimizer
from jbert.training.phases import Phase
from jbert.training.step import Trainer
from jbert.training.workdir import Workdir

log = logging.getLogger(__name__)

_ROW_LENGTH_MULTIPLE, _SPLASH_MULTIPLE = 8, 128


class Run(NamedTuple):
    """A task with its data, on these devices."""

    config: Config  # with all that it left to its source model and its data filled in
    task: Task
    dataset: Dataset
    compiler: StepCompiler
    miner: Miner

    @property
    def trainer(self) -> Trainer:
        return self.compiler.trainer

    @property
    def summary(self) -> list[tuple[str, str]]:
        """Of the objective and the data."""
        return [("objective", self.task.describe()), *self.dataset.summary]


def build_run(
    data: TaskData,
    start: StartingPoint,
    workdir: Workdir | None = None,
    optimizer: CustomOptimizer | None = None,
    least_vocab_size: int = 0,
) -> Run:
    """What is quick to check comes before what may take hours: learning a vocabulary, and opening the data.

    `least_vocab_size` adds unused rows to the vocabulary, so that a benchmark's step costs as much as a real one.
    """
    config, tokenizer = start.shape_and_tokenizer(workdir)
    task_type = task_of(config)  # which in pre-training may follow from the source model
    check_family(task_type, config)
    refuse_unused_keys(config, start.shipped, workdir)
    task_type.check_batches(config, sharding.row_shards(checked_mesh(config)))
    tokenizer = task_type.checked_tokenizer(config, tokenizer or data.tokenizer(config))
    family_of(config.model.architecture).require_padding(tokenizer.special.pad)
    recipe, miner = start.recipe(config), Miner(config.finetune.miner, workdir)
    config = data.complete_config(config, tokenizer)
    if workdir:
        workdir.check_config(config)

    mesh = checked_mesh(config, tokenizer.size)
    task_type.check_batches(config, sharding.row_shards(mesh))
    setup = dataclasses.replace(setup_on(mesh, config, tokenizer, start), recipe=recipe, mine=miner)
    if workdir and not config.tasks:
        setup = dataclasses.replace(setup, earlier_corpora=workdir.earlier_corpora(config))
    if least_vocab_size > setup.vocab_size:
        setup = dataclasses.replace(setup, padded_vocab_size=least_vocab_size)
    dataset = data.open(config, setup, mesh, _length_multiple(config, mesh))
    dataset = dataset._replace(training_digests=dataset.training_digests + start.digests())
    setup = dataclasses.replace(setup, log_frequencies=dataset.log_frequencies, target_length=dataset.target_length)
    task = task_type.from_config(config, setup)
    earlier_kernels = workdir.kernels(hardware_name()) if workdir else {}
    phases = [stage.phase for stage in dataset.stages]
    return Run(config, task, dataset, checked_compiler(config, task, mesh, phases, earlier_kernels, optimizer), miner)


def check_family(task_type: type[Task], config: Config) -> None:
    """Refuse now a model that could not be exported at the end."""
    family = family_of(config.model.architecture)
    for head in task_type.required_heads(config):
        family.require_head(head)
    if not keeps_pooling(config.model.architecture):
        lack = f"In Transformers, a {family.model_type} cannot have model.pooling={config.model.pooling}"
        if config.pretrain.pair_head in task_type.required_heads(config):
            raise UserError(
                f"{lack}, so it could not be exported. Unset that, or pretrain.{config.pretrain.pair_head}."
            )
        if config.finetune.task not in (None, "tag", "span", "embed"):
            log.warning(f"{lack}, so this model will export only as ONNX or StableHLO.")


def setup_on(mesh: Mesh, config: Config, tokenizer: Tokenizer, start: StartingPoint) -> Setup:
    """With plain attention, which takes any length. Each phase's step then gets a `Compute` of its own."""
    platform = platform_of(mesh)
    compute = Compute(config.model.precision_on(platform), scan=platform != "cpu")
    teacher = start.checked_teacher(config, tokenizer)
    return Setup(config.model.architecture, tokenizer, config.train.seq_len, compute, teacher=teacher)


def checked_compiler(
    config: Config,
    task: Task,
    mesh: Mesh,
    phases: Sequence[Phase],
    earlier_kernels: Mapping[int, Compute],
    optimizer: CustomOptimizer | None = None,
) -> StepCompiler:
    """With kernels that have passed their check on these devices."""
    model, by_length = config.model.with_shape_of(task.network.architecture), {}
    for _, _, seq_len, rows in phases:
        if seq_len not in by_length:
            earlier = earlier_kernels.get(seq_len)
            with watchdog.watching("compiling", seq_len):
                choice = checked_kernel(model, mesh, rows, seq_len, earlier.attention if earlier else None)
                earlier_norm = earlier.fused_norm if earlier else None
                by_length[seq_len] = with_checked_norm(choice, model, mesh, rows, seq_len, earlier_norm)
    return StepCompiler(
        config, task, mesh, smallest_capacity(), {phase: by_length[phase.seq_len] for phase in phases}, optimizer
    )


def _length_multiple(config: Config, mesh: Mesh) -> int:
    is_splash_wanted = config.model.attention == "splash" or (not config.model.attention and platform_of(mesh) == "tpu")
    return _SPLASH_MULTIPLE if is_splash_wanted and not config.model.attention_dropout else _ROW_LENGTH_MULTIPLE
