"""The data of a reranker: queries with their documents and negatives, or crops of plain text."""

import dataclasses
import itertools
import logging
from typing import cast

from jbert.config import Config
from jbert.data.labelled.texts import TextExample
from jbert.data.retrieval.beir import collection_of
from jbert.data.retrieval.documents import Document
from jbert.data.retrieval.matches import Matches
from jbert.data.retrieval.splits import read_match_splits
from jbert.datasets.dataset import Context, TaskData
from jbert.datasets.labelled import example_rows
from jbert.datasets.matches import MatchData, Prepared, spread
from jbert.datasets.plain_text import PlainText, as_texts
from jbert.errors import UserError
from jbert.inference.predictor import Predictor
from jbert.inference.search import pair_scores, reranked
from jbert.scoring.bm25 import Bm25
from jbert.scoring.classes import number_scores
from jbert.scoring.nearest import nearest
from jbert.scoring.retrieval import METRICS, retrieval_scores
from jbert.tasks.rerank import Rerank
from jbert.tokenizer import Tokenizer
from jbert.types import Params

log = logging.getLogger(__name__)

_LABELS = ("relevance",)
_MOST_CROPS = 100_000  # mining compares each with all the others
_HELD_OUT_QUERIES, _HELD_OUT_CANDIDATES = 500, 10


def find_rerank_data(config: Config) -> TaskData:
    train, held_out = read_match_splits(config.data)
    return _RerankData(train, held_out) if train else _CroppedData(config, held_out)


class _RerankData(MatchData):
    metrics, negatives_needed = METRICS[:2], 4

    def complete_config(self, config: Config, tokenizer: Tokenizer) -> Config:
        if config.finetune.labels not in ((), _LABELS) or config.finetune.output not in (None, "number"):
            raise UserError("A reranker gives one number. Leave finetune.labels and finetune.output unset.")
        finetune = dataclasses.replace(config.finetune, labels=_LABELS, output="number")
        return super().complete_config(dataclasses.replace(config, finetune=finetune), tokenizer)

    def prepare(self, train: Matches, context: Context) -> Prepared:
        """Scores are scaled to lie from 0 to 1."""
        task, scores, pairs = cast(Rerank, context.task), [example.score for example in train.examples], []
        low, high = min(scores), max(scores)
        for place, query, document, negatives, score in train.examples:
            target = (score - low) / (high - low) if train.is_scored else 1.0
            pairs.append(TextExample(place, None, query, document, f"{target:.6f}"))
            pairs += [TextExample(place, None, query, text, "0") for text in negatives]
        sequences = (tokens for (tokens,) in task.training_sequences(pairs))
        groups = [list(itertools.islice(sequences, 1 + len(example.negatives))) for example in train.examples]
        task.log_notes()
        rows, predictor = (
            example_rows(groups, task.name, context, apart=True),
            Predictor(task, context.mesh),
        )
        return Prepared(
            groups, rows, rows.shape, lambda *inputs: _score(predictor, *inputs), {"pairs": True, "reranks": True}
        )


class _CroppedData(_RerankData):
    """Plain text. Negatives must be mined for its crops, so these are drawn once."""

    def __init__(self, config: Config, held_out: dict[str, Matches]) -> None:
        if config.data.weights:
            raise UserError("A reranker's crops all count alike. Unset data.weights.")
        self._text = PlainText(config, held_out)

    def check(self, config: Config, tokenizer: Tokenizer | None) -> None:
        self._text.check(tokenizer)

    def complete_config(self, config: Config, tokenizer: Tokenizer) -> Config:
        (crops,) = self._text.crops(tokenizer)
        if crops.count > _MOST_CROPS:
            log.info(f"Of the {crops.count:,} passages, {_MOST_CROPS:,} are cropped.")
        self._train, self._held_out = as_texts(crops, tokenizer, _MOST_CROPS), self._text.held_out(tokenizer)
        return super().complete_config(config, tokenizer)


def _score(predictor: Predictor, params: Params, matches: Matches) -> dict[str, float]:
    """A query's candidates are BM25's best, and the documents that the data judges for it."""
    if matches.is_scored:
        found = pair_scores(predictor, params, [(example.text, example.pair) for example in matches.examples])
        return number_scores([example.score for example in matches.examples], found)
    collection = collection_of(matches)
    judged = {query.text: own for query, own in zip(collection.queries, collection.relevance, strict=True)}
    queries, texts = spread(list(judged), _HELD_OUT_QUERIES), dict(collection.documents())
    hits = nearest(Bm25(queries, texts.values()), collection.documents(), _HELD_OUT_CANDIDATES)
    candidates = [
        list(dict.fromkeys([*(hit.document.id for hit in own), *judged[query]]))
        for query, own in zip(queries, hits, strict=True)
    ]
    documents = [[Document(name, texts[name]) for name in names] for names in candidates]
    rankings = [[hit.document.id for hit in own] for own in reranked(predictor, params, queries, documents)]
    metrics = retrieval_scores(rankings, [judged[query] for query in queries])
    return {name: metrics[name] for name in _RerankData.metrics}
