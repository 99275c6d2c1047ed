"""A model from a work directory's checkpoint."""

import logging
from pathlib import Path
from typing import Any

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from jbert.config import Config, FinetuneConfig
from jbert.errors import UserError
from jbert.loading.weights import Weights
from jbert.models.block_checks import require_same_block
from jbert.models.network import Network
from jbert.storage import in_memory
from jbert.tasks import task_of
from jbert.tasks.base.task import Setup, Task
from jbert.tasks.multitask import HEADS
from jbert.tasks.subtasks import subtask_config
from jbert.tasks.table import TASKS, custom_task
from jbert.training.checkpoints import Checkpoints
from jbert.training.records import read_metrics
from jbert.training.selection import mean_of, read_average
from jbert.training.stages import stage_of
from jbert.training.workdir import Workdir
from jbert.types import Params

log = logging.getLogger(__name__)

CODE = "python_code"  # the entry of a run's `inputs` that describes the code that was passed to `jbert.fit`


def from_workdir(path: Path, step: int | None, part: str | None) -> Weights:
    workdir = Workdir(path)
    config = workdir.config()
    require_same_block(config.model.architecture)
    tokenizer = workdir.tokenizer().with_template(config.template)
    with Checkpoints(workdir.checkpoints) as checkpoints:
        if not any(saved := checkpoints.finished_steps() if workdir.has_checksums else checkpoints.steps()):
            raise UserError(
                f"{path} has no checkpoint yet. Let the run reach step {config.train.save_every:,} or its end."
            )
        average = read_average(path, config.train.last_step) if step is None else None
        if average and average.is_best and config.train.average_checkpoints > 1:
            steps = average.steps
        else:
            average, steps = None, [_default_step(path, config, checkpoints, saved[-1]) if step is None else step]
        for step in steps:
            if step not in saved:
                raise UserError(f"{path} has no checkpoint of step {step}. Choose from: {', '.join(map(str, saved))}.")
            if workdir.has_checksums and (problem := checkpoints.damage(step)):
                others = ", ".join(str(other) for other in saved if other != step) or "none is left"
                raise UserError(
                    f"The checkpoint of step {step:,} in {path} is damaged or unfinished: {problem}. "
                    f"Export another with --step: {others}."
                )
        trained = mean_of(steps, checkpoints.restore_params)
    evaluated = [line for line in read_metrics(path) if line["step"] == steps[-1]]
    metrics = {"step": steps[-1], **average.metrics} if average else (evaluated or [{}])[-1]
    history = {"step": steps[-1], "averaged": len(steps), "summary": workdir.summary(), "metrics": metrics}
    history["lineage"] = [fork.sentence for fork in workdir.lineage()]
    inputs = workdir.inputs()
    code = inputs.pop(CODE, {})
    if config.tasks:
        part = _checked_part(path, part, list(config.tasks)) or _first_task(path, config)
        config, inputs = subtask_config(config, part), inputs["tasks"][part]
        trained, history = {"encoder": trained["encoder"], **trained[HEADS][part]}, _task_history(history, part)
        part = None
    history["config"] = config
    if config.stages:  # a stage may have changed the model's rotary base
        config = config.with_values(dict(stage_of(config, steps[-1]).changes))

    setup = Setup(config.model.architecture, tokenizer, config.train.seq_len, recipe=workdir.recipe())
    if str(config.task).startswith(in_memory.PREFIX) and not in_memory.find(str(config.task)):
        network, params = task_of(config).from_config(config, setup).parts(trained)["encoder"]
        standard = code.get("standard_heads", [])
        kept = [name for name in standard if name in network.head_names]  # a `repeat` head is only for training
        if left_out := trained.keys() - {"encoder", *standard}:
            log.info(
                f"{path} is loaded without the heads that were defined in Python: {', '.join(sorted(left_out))}. "
                "For those, pass the class as `jbert.load(…, objective=…)`."
            )
        _checked_part(path, part, ["encoder"])
        network = network.clone(heads=tuple(map(network.head_named, kept)))
        params = {name: params[name] for name in ("encoder", *kept)}
        return Weights(str(path), network, params, tokenizer, FinetuneConfig(), setup.seq_len, history)
    if config.finetune.task and config.task not in TASKS and not custom_task(config.task):
        log.warning(
            f"{path} has the head of a task `{config.task}` that was defined in Python, so only its encoder is "
            "loaded. For both, pass the class as `jbert.load(…, task=…)`."
        )
        network = Network(setup.architecture, setup.vocab_size, has_pooler="pooler" in trained["encoder"])
        params = {"encoder": trained["encoder"]}
        return Weights(str(path), network, params, tokenizer, FinetuneConfig(), setup.seq_len, history)
    task = task_of(config).from_config(config, setup)
    trained = _params_for_task(trained, task, path)
    parts = task.parts(trained)
    network, params = parts[_checked_part(path, part, list(parts)) or next(iter(parts))]
    companions = {} if part else {name: trained[name] for name in trained.keys() - params.keys()}
    weights = Weights(str(path), network, params, tokenizer, config.finetune, config.train.seq_len, history, companions)
    weights = weights._replace(inputs=inputs, codes=config.data.codes, task_type=custom_task(config.task))
    return weights._replace(**task.loaded_settings(config, inputs))


def _default_step(path: Path, config: Config, checkpoints: Checkpoints, newest: int) -> int:
    """Return the best step, or else the newest. Step 0 is the best only once a later one has been scored."""
    best, key = checkpoints.best_step(), f"eval/{config.finetune.metric}"
    if best == 0 and any(line["step"] and key in line for line in read_metrics(path)):
        log.info(f"No step in {path} has improved on step 0, so this is the model that the run began with.")
        return 0
    return best or newest


def _checked_part(path: Path, part: str | None, names: list[str]) -> str | None:
    if part not in (None, *names):
        raise UserError(f"{path} has no {part}. Leave out --part, or choose from: {', '.join(names)}.")
    return part


def _first_task(path: Path, config: Config) -> str:
    name = next(name for name in config.tasks if subtask_config(config, name).finetune.task)
    log.info(f"{path} holds the tasks {', '.join(config.tasks)}. This is {path}@{name}.")
    return name


def _task_history(history: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the history with only one task's figures, and the objective of the whole run."""
    summary = [
        (label.replace(f"{name}: ", "", 1) if label != "objective" else "trained as", text)
        for label, text in history["summary"]
        if label.startswith(f"{name}: ") or label == "objective"
    ]
    metrics = {
        key.replace(f"/{name}/", "/", 1): value
        for key, value in history["metrics"].items()
        if key.startswith(f"eval/{name}/") or key == "step"
    }
    return history | {"summary": summary, "metrics": metrics}


def _params_for_task(trained: Params, task: Task, path: Path) -> Params:
    """Return the parameters without those that only other tasks use, such as a pooler, and check their shapes."""
    expected, stored = flatten_dict(jax.eval_shape(task.init, jax.random.key(0))), flatten_dict(trained)
    kept = {name: value for name, value in stored.items() if name in expected or name[0] != "encoder"}
    if {name: value.shape for name, value in kept.items()} != {name: leaf.shape for name, leaf in expected.items()}:
        raise UserError(
            f"The checkpoint in {path} has other parameters than `{type(task).__name__}` wants. "
            "If that is a class of your own, give it the head that it was trained with."
        )
    return dict(unflatten_dict(kept))
