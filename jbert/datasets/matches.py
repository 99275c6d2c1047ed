"""The data that an embedding model and a reranker share: queries, their documents, and hard negatives."""

import abc
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jbert.config import Config
from jbert.data.retrieval.matches import Match, Matches
from jbert.data.rows.example_rows import steps_per_epoch
from jbert.data.rows.preview import show_tokens, shown_among
from jbert.data.rows.sequences import SequenceGroup, Shape
from jbert.datasets.dataset import Context, Dataset, Mine, TaskData
from jbert.datasets.labelled import digest_of, scored_sets, with_defaults
from jbert.errors import UserError
from jbert.scoring.retrieval import METRICS, trec_eval
from jbert.tokenizer import Tokenizer
from jbert.training.loop import StageData
from jbert.training.stages import Stage
from jbert.types import Batch, Params

log = logging.getLogger(__name__)

SIMILARITY_METRICS = ("spearman", "pearson")
_MOST_NEGATIVES = 15  # of an example's own, since the example with the most sets the size of every step's scores
_MOST_POSITIVES = 100  # that mining looks past
_MOST_DISTRACTORS = 10_000  # of a corpus, in each evaluation

Score = Callable[[Params, Matches], dict[str, float]]


class Prepared(NamedTuple):
    """What a task makes of the training examples."""

    groups: Sequence[SequenceGroup]  # each example's sequences
    rows: Callable[[np.ndarray], Batch]
    shape: Shape
    score: Score
    inputs: dict[str, object]


class MatchData(TaskData):
    """Examples that are read whole."""

    metrics: Sequence[str] = METRICS
    negatives_needed = 0  # that are mined by default, if the data has none

    def __init__(self, train: Matches, held_out: dict[str, Matches]) -> None:
        self._train, self._held_out = train, held_out

    @abc.abstractmethod
    def prepare(self, train: Matches, context: Context) -> Prepared: ...

    def complete_config(self, config: Config, tokenizer: Tokenizer) -> Config:
        self._negatives_to_mine(config)
        return with_defaults(config, metrics_of(self._held_out, self.metrics), len(self._train.examples))

    def open(self, context: Context) -> Dataset:
        config, tokenizer = context.config, context.task.tokenizer
        train, steps, mined = self._train, config.train.last_step, self._negatives_to_mine(config)
        examples = _with_negatives(train, mined, context.mine)
        groups, rows, shape, score, inputs = self.prepare(train._replace(examples=examples), context)
        epochs = steps / steps_per_epoch(len(examples), config.train.batch_size)
        kind = f"scored pairs, {epochs:.3g} epochs"
        if not train.is_scored:
            negatives = sum(len(example.negatives) for example in examples)
            kind = f"matching pairs with {negatives:,} hard negatives, {epochs:.3g} epochs"
        summary = [
            ("steps", f"{steps:,} of {config.train.batch_size:,} examples, in {shape.rows} x {shape.length}"),
            ("examples", f"{len(examples):,} {kind}"),
        ]
        preview = [("columns", train.columns)] if train.columns else []
        for number in shown_among(len(groups)):
            texts = "  |  ".join(show_tokens(tokenizer, tokens.ids) for tokens in groups[number][:3])
            preview.append(("example", f"{texts}  ->  {examples[number].score:g}" if train.is_scored else texts))
        stage = context.only_stage(shape.rows, shape.length)
        dataset = match_dataset(config, stage, rows, self._held_out, score, summary, [digest_of(examples)])
        return dataset._replace(preview=preview, inputs=inputs)

    def _negatives_to_mine(self, config: Config) -> int:
        count, miner = config.finetune.negatives, config.finetune.miner
        if self._train.is_scored and (count or miner):
            raise UserError("Scored pairs have no negatives to mine. Unset finetune.negatives and finetune.miner.")
        if count == 0 and miner:
            raise UserError("finetune.miner is set, and finetune.negatives is 0. Unset one of them.")
        has_own = self._train.is_scored or any(example.negatives for example in self._train.examples)
        if count == 0 and self.negatives_needed and not has_own:
            raise UserError("The data has no negatives, and a reranker needs some. Leave finetune.negatives unset.")
        if count is not None:
            return count
        if miner:
            return max(self.negatives_needed, 1)
        return 0 if has_own else self.negatives_needed


def metrics_of(held_out: dict[str, Matches], for_retrieval: Sequence[str] = METRICS) -> Sequence[str]:
    are_scored = [own.is_scored for own in held_out.values()] or [False]
    if not all(are_scored):
        trec_eval()  # now, and not after the first epoch
    return SIMILARITY_METRICS if are_scored[0] else for_retrieval


def match_dataset(
    config: Config,
    stage: Stage,
    rows: Callable[[np.ndarray], Batch],
    held_out: dict[str, Matches],
    score: Score,
    summary: list[tuple[str, str]],
    training_digests: list[str],
) -> Dataset:
    held_out = {name: own._replace(corpus=spread(own.corpus, _MOST_DISTRACTORS)) for name, own in held_out.items()}
    for name, own in held_out.items():
        among = "" if own.is_scored else f", among {len(own.documents):,} documents"
        summary = [*summary, ("held out", f"{name}: {len(own.examples):,} pairs{among}")]
    return Dataset(
        [StageData(stage, rows, scored_sets(held_out, score))],
        [*summary, ("best by", f"held-out {config.finetune.metric}")],
        training_digests,
        held_out_digests=[digest_of(own.examples) for own in held_out.values()],
        metric=config.finetune.metric,
    )


def spread(items: Sequence[str], most: int) -> Sequence[str]:
    return items if len(items) <= most else [items[number * len(items) // most] for number in range(most)]


def _with_negatives(train: Matches, count: int, mine: Mine) -> list[Match]:
    """With so many mined ones beside its own. What the data gives as a match for a query is never its negative."""
    if train.is_scored:
        return train.examples
    positives: dict[str, set[str]] = {}
    for example in train.examples:
        positives.setdefault(example.text, {example.text}).add(example.pair)
    nearest: dict[str, list[str]] = {}
    if count:
        documents, most_own = train.documents, max(len(example.negatives) for example in train.examples)
        top = count + min(max(map(len, positives.values())) + most_own, _MOST_POSITIVES)
        found = mine(list(positives), documents, top).tolist()
        nearest = {query: [documents[n] for n in numbers] for query, numbers in zip(positives, found, strict=True)}
    if over := sum(len(example.negatives) > _MOST_NEGATIVES for example in train.examples):
        log.warning(f"{over:,} example(s) have over {_MOST_NEGATIVES} negatives, and keep only the first so many.")

    def completed(example: Match) -> Match:
        known = positives[example.text]
        own = [text for text in example.negatives if text not in known][:_MOST_NEGATIVES]
        mined = [text for text in nearest.get(example.text, ()) if text not in known and text not in own]
        return example._replace(negatives=(*own, *mined[:count]))

    return list(map(completed, train.examples))
