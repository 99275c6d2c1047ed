"""Turn the config that the user gave into the run that it stands for.

`train`, `train --check`, `plan` and `benchmark` all start here, and no value of the config changes afterwards.
"""

import dataclasses
import logging
from collections.abc import Callable
from typing import NamedTuple

from jbert import datasets
from jbert.config import Architecture, Config
from jbert.config.convert import as_flat, to_config
from jbert.config.loading import GivenConfig
from jbert.config.sizing import BY_SIZE, keys_sized_by_source
from jbert.config.soundness import require_sound
from jbert.datasets.dataset import TaskData
from jbert.errors import UserError
from jbert.families import family_named
from jbert.models.block_checks import require_same_block
from jbert.runs.devices import Devices
from jbert.runs.stage_checks import check_each_stage, check_stages
from jbert.runs.starting_point import StartingPoint
from jbert.runs.stored_config import with_extensions, with_stored_values
from jbert.runs.task_switch import with_switch_spelt_out
from jbert.runs.tokenizer_choice import choose_tokenizer
from jbert.runs.unused_keys import refuse_unused_keys
from jbert.runs.users_block import with_users_block
from jbert.tasks import task_of
from jbert.tasks.table import default_task
from jbert.tokenizer import Tokenizer
from jbert.training.stages import Stage, plan_stages
from jbert.training.workdir import Workdir

log = logging.getLogger(__name__)


class ResolvedRun(NamedTuple):
    """What will run. Its config names the task, and has every value that was left to a rule, a model or the data."""

    given: GivenConfig
    config: Config
    tokenizer: Tokenizer
    data: TaskData
    start: StartingPoint
    devices: Devices
    workdir: Workdir | None

    @property
    def stages(self) -> list[Stage]:
        return plan_stages(self.config)


def resolve(
    given: GivenConfig,
    devices: Devices,
    workdir: Workdir | None = None,
    find_data: Callable[[Config], TaskData] = datasets.find_data,
) -> ResolvedRun:
    """Fill in the config, and refuse its mistakes. The quick checks come before a vocabulary is learnt."""
    given = with_stored_values(given, workdir)
    resumed = workdir if workdir and workdir.has_checkpoint else None
    if not (resumed and resumed.config().model.causal):  # a decoder that has begun stays one
        given = given._replace(config=with_switch_spelt_out(given.config, given.chosen))
    if resumed:
        require_same_block(resumed.config().model.architecture)
    elif not given.config.source:
        require_sound(given.config.model.architecture)
    start = StartingPoint(given.config, given.chosen, workdir)

    config = given.config if given.config.task else with_task(given.config, start.architecture)
    if config.source and config.pretrain.task:  # whose keys may depend on the kind of model
        config = _with_source_shape(config, start.architecture, given.sized)
    refuse_unused_keys(config, given.shipped, workdir)
    data = find_data(config)
    if config.source and not config.pretrain.task:
        config = _with_source_shape(config, start.architecture, given.sized)
    if given.is_mask_rate_open and (rate := start.mask_rate(config)):
        config = dataclasses.replace(config, pretrain=dataclasses.replace(config.pretrain, mask_rate=rate))
    config = with_users_block(config, start, is_resumed=bool(resumed))
    check_model(config)
    check_stages(config)
    check_batches(config, devices)

    tokenizer = choose_tokenizer(given, config, start, data, workdir)
    start.check(config, tokenizer)
    if not (config.data.any_vocabulary or resumed):
        data.check_vocabulary(config, tokenizer)

    if config.optimizer.learning_rate is None and (resumed or not config.finetune.task):
        rate = resumed.config().optimizer.learning_rate if resumed else start.learning_rate(tokenizer)
        config = dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, learning_rate=rate))
    config = data.complete_config(config, tokenizer)
    if resumed:
        config = with_extensions(config, resumed)
    elif config.branch is None:
        config = dataclasses.replace(config, branch=start.branch(config))
    return ResolvedRun(given, config, tokenizer, data, start, devices, workdir)


def with_task(config: Config, model: Architecture) -> Config:
    """Return the config with its task named."""
    if config.task:
        return config
    return dataclasses.replace(config, pretrain=dataclasses.replace(config.pretrain, task=default_task(config, model)))


def _with_source_shape(config: Config, model: Architecture, sized: frozenset[str]) -> Config:
    """Give the config the source model's architecture, and the keys that follow the size their values for that."""
    shaped = dataclasses.replace(config, model=config.model.with_shape_of(model))
    return to_config(as_flat(shaped) | dict.fromkeys(keys_sized_by_source(sized), BY_SIZE)).with_shape_of(model)


def check_model(config: Config) -> None:
    """Refuse a model that the task cannot train."""
    task_type, model = task_of(config), config.model
    task_type.check_config(config)
    if model.family:
        family_named(model.family)
    if model.global_tokens and config.pretrain.generator_size:
        raise UserError("ELECTRA's objective cannot train a model with global tokens. Use MLM, or another model.")
    if model.pooling == "mean" and config.finetune.task and not task_type.reads_pooling:
        log.info(f"model.pooling has no bearing on `{config.task}`.")


def check_batches(config: Config, devices: Devices) -> None:
    """Refuse batches that do not divide over the devices, if those are known."""
    if devices.all:
        row_shards = devices.row_shards(config)
        check_each_stage(config, lambda staged: task_of(staged).check_batches(staged, row_shards))
