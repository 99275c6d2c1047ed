"""Turn each kind of task's files into training rows and held-out sets."""

from jbert.config import Config
from jbert.datasets.corpus import CorpusData
from jbert.datasets.dataset import TaskData
from jbert.datasets.embedding import find_embedding_data
from jbert.datasets.labelled import LabelledData
from jbert.datasets.multitask import MultitaskData
from jbert.datasets.pairs import PairData
from jbert.datasets.rerank import find_rerank_data
from jbert.tasks import task_of
from jbert.tasks.base.finetune import FinetuneTask
from jbert.tasks.contrastive import Contrastive
from jbert.tasks.multitask import Multitask
from jbert.tasks.rerank import Rerank
from jbert.tasks.seq2seq import Seq2Seq


def find_data(config: Config) -> TaskData:
    task_type = task_of(config)
    if issubclass(task_type, Multitask):
        return MultitaskData(config, find_data)
    config.require_data()
    if issubclass(task_type, Seq2Seq):
        return PairData(config)
    if issubclass(task_type, Contrastive):
        return find_embedding_data(config)
    if issubclass(task_type, Rerank):
        return find_rerank_data(config)
    return LabelledData(task_type, config) if issubclass(task_type, FinetuneTask) else CorpusData(config)
