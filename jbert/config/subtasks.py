"""The config of each task in a run of several, as if it ran alone."""

import dataclasses
import re
from typing import Any

from jbert.config.config import RUN_KEYS, Config
from jbert.config.sections import DataConfig, FinetuneConfig, MaskConfig, PretrainConfig, SubtaskConfig
from jbert.errors import UserError

SHARED_KEYS = ("frozen_layers", "layer_decay", "epochs", "patience")  # of `finetune`, as there is one encoder


def changed_keys(section: Any) -> list[str]:
    """Those that do not have their default."""
    return [key for key, value in vars(section).items() if value != getattr(type(section), key)]


def subtask_configs(config: Config) -> dict[str, Config]:
    if not config.tasks:
        raise UserError(
            "There are no tasks to train. Give each a name, a task and data, as in --config.tasks.ner.task=tag "
            "--config.tasks.ner.data.train=FILE."
        )
    stray = [f"data.{key}" for key in changed_keys(config.data) if key != "tokenizer"]
    stray += [f"finetune.{key}" for key in changed_keys(config.finetune) if key not in (*SHARED_KEYS, *RUN_KEYS)]
    if stray:
        raise UserError(f"{stray[0]} belongs to one task. Set tasks.NAME.{stray[0]} instead.")
    return {name: _alone(config, name, own) for name, own in config.tasks.items()}


def _alone(config: Config, name: str, own: SubtaskConfig) -> Config:
    _check(name, own)
    finetune = dataclasses.replace(own.finetune, **{key: getattr(config.finetune, key) for key in SHARED_KEYS})
    sizes: dict[str, Any] = {
        "batch_size": own.batch_size or config.train.batch_size,
        "seq_len": own.seq_len or config.train.seq_len,
    }
    train, optimizer = dataclasses.replace(config.train, long_fraction=0, **sizes), config.optimizer
    if own.task == "mlm":  # which takes the steps and the rate that the labelled tasks will choose
        train = dataclasses.replace(train, steps=train.steps or 1)
        optimizer = dataclasses.replace(optimizer, learning_rate=optimizer.learning_rate or 0)
    return dataclasses.replace(
        config,
        tasks={},
        data=own.data,
        pretrain=PretrainConfig(nsp=False, **vars(own.pretrain)),
        finetune=FinetuneConfig() if own.task == "mlm" else dataclasses.replace(finetune, task=own.task),
        train=train,
        optimizer=optimizer,
    )


def _check(name: str, own: SubtaskConfig) -> None:
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise UserError(f"A task cannot be called `{name}`. Give it a name of letters, digits and `_`.")
    if not own.task:
        raise UserError(f"tasks.{name}.task is not set. Set it to classify, choice, span, tag or mlm.")
    if not own.data.train:
        raise UserError(f"The task `{name}` has no data. Set tasks.{name}.data.train.")
    if shared := [key for key in changed_keys(own.finetune) if key in SHARED_KEYS]:
        raise UserError(f"All tasks share one finetune.{shared[0]}. Set that, and not tasks.{name}'s.")
    unused = [f"finetune.{key}" for key in changed_keys(own.finetune) if key in ("task", "feature_layers")]
    if own.task == "mlm":
        unused = [f"finetune.{key}" for key in changed_keys(own.finetune)]
    elif own.pretrain != MaskConfig():
        unused.append(f"pretrain.{changed_keys(own.pretrain)[0]}")
    if own.data.tokenizer != DataConfig.tokenizer:
        unused.append("data.tokenizer")
    if unused:
        raise UserError(f"tasks.{name}.{unused[0]} has no meaning for `{own.task}` beside other tasks. Leave it unset.")
