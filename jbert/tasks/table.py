"""The table of tasks. A new task is one file and one line here."""

from typing import Any

from jbert.config import Architecture, Config
from jbert.errors import UserError
from jbert.storage import in_memory
from jbert.tasks.base.finetune import FinetuneTask
from jbert.tasks.base.task import DECODER, ENCODER_DECODER, T5, XLNET, Task, model_kind
from jbert.tasks.causal_lm import CausalLm
from jbert.tasks.choice import Choice
from jbert.tasks.classify import Classify
from jbert.tasks.contrastive import Contrastive
from jbert.tasks.distill import Distill
from jbert.tasks.electra import Electra
from jbert.tasks.mlm import Mlm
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
    "classify": Classify,
    "choice": Choice,
    "span": Span,
    "tag": Tag,
    "embed": Contrastive,
    "rerank": Rerank,
    "seq2seq": Seq2Seq,
}


def default_task(config: Config, model: Architecture) -> str:
    """Return the pre-training task for a config that names none: MLM, unless the model or a key rules that out."""
    pretrain, kind = config.pretrain, model_kind(model)
    if kind == T5 and not config.data.directions:
        return "span_corruption"
    if kind in (T5, ENCODER_DECODER):
        if not config.model.decoder_layers:
            raise UserError(f"{config.source} trains on pairs of texts here. Pass --config=finetune/seq2seq.")
        return "seq2seq"
    if kind in (DECODER, XLNET):
        return "lm" if kind == DECODER else "plm"
    if pretrain.generator_size:
        return "electra"
    return "distill" if pretrain.teacher and (pretrain.soft_weight or pretrain.cosine_weight) else "mlm"


def finetune_tasks() -> dict[str, type[FinetuneTask[Any]]]:
    """Return the tasks that train a head on labelled examples."""
    return {name: task for name, task in TASKS.items() if issubclass(task, FinetuneTask)}


def custom_task(name: str | None) -> type[FinetuneTask[Any]] | None:
    """Return the task of this name that the user passed in Python, if there is one."""
    task: type[FinetuneTask[Any]] | None = in_memory.find(f"task:{name}")
    return task
