"""The tasks, one to a file. A task defines its config keys, heads and loss, and in fine-tuning also its metrics."""

from jbert.config import Config
from jbert.errors import UserError
from jbert.tasks.base.task import Task
from jbert.tasks.multitask import Multitask
from jbert.tasks.table import TASKS, custom_task

TASKS["multitask"] = Multitask  # It looks its subtasks up in the table, so table.py cannot import it.


def task_of(config: Config) -> type[Task]:
    """Return the task that the config names in `finetune.task` or `pretrain.task`."""
    key = "finetune.task" if config.finetune.task else "pretrain.task"
    allowed = {name: task for name, task in TASKS.items() if key in task.other_keys}
    if task := custom_task(config.finetune.task) or allowed.get(str(config.task)):
        return task
    from_python = "; or pass your own as `jbert.fit(task=…)`" if config.finetune.task else ""
    raise UserError(f"{key} cannot be {config.task!r}. Choose from: {', '.join(allowed)}{from_python}.")
