"""One file for each task: its head, its data, its loss, and in fine-tuning its predictions and scores."""

from typing import Any

from jbert.config import Config
from jbert.errors import UserError
from jbert.storage import in_memory
from jbert.tasks.base.finetune import FinetuneTask
from jbert.tasks.base.task import Task
from jbert.tasks.causal_lm import CausalLm
from jbert.tasks.choice import Choice
from jbert.tasks.classify import Classify
from jbert.tasks.contrastive import Contrastive
from jbert.tasks.distill import Distill
from jbert.tasks.electra import Electra
from jbert.tasks.mlm import Mlm
from jbert.tasks.multitask import Multitask
from jbert.tasks.permutation_lm import PermutationLm
from jbert.tasks.rerank import Rerank
from jbert.tasks.seq2seq import Seq2Seq
from jbert.tasks.span import Span
from jbert.tasks.span_corruption import SpanCorruption
from jbert.tasks.tag import Tag

TASKS: dict[str, type[Task]] = {
    "mlm": Mlm,
    "electra": Electra,
    "distill": Distill,
    "lm": CausalLm,
    "plm": PermutationLm,
    "span_corruption": SpanCorruption,
    "seq2seq": Seq2Seq,
    "classify": Classify,
    "choice": Choice,
    "span": Span,
    "tag": Tag,
    "embed": Contrastive,
    "rerank": Rerank,
    "multitask": Multitask,
}
_WITHOUT_LABELS = ("seq2seq", "embed", "multitask")  # which fine-tune, and are no `FinetuneTask`


def task_of(config: Config) -> type[Task]:
    return finetune_task(config.task) if config.finetune.task not in (None, *_WITHOUT_LABELS) else TASKS[config.task]


def finetune_tasks() -> dict[str, type[FinetuneTask[Any]]]:
    return {name: task for name, task in TASKS.items() if issubclass(task, FinetuneTask)}


def custom_task(name: str) -> type[FinetuneTask[Any]] | None:
    """One that the user passed in Python."""
    found: type[FinetuneTask[Any]] | None = in_memory.find(f"task:{name}")
    return found


def finetune_task(name: str) -> type[FinetuneTask[Any]]:
    if found := custom_task(name):
        return found
    if name not in finetune_tasks():
        names = ", ".join([*finetune_tasks(), *_WITHOUT_LABELS])
        raise UserError(
            f"finetune.task cannot be {name!r}. Choose from: {names}; or pass your own as `jbert.fit(task=…)`."
        )
    return finetune_tasks()[name]
