"""nDCG, reciprocal rank and recall, by trec_eval."""

from collections.abc import Mapping, Sequence
from types import ModuleType

import numpy as np

from jbert.errors import require_extra

DEPTH = 100
_MEASURES = {"ndcg@10": ("ndcg_cut_10", 10), "mrr@10": ("recip_rank", 10), "recall@100": (f"recall_{DEPTH}", DEPTH)}
METRICS = tuple(_MEASURES)


def trec_eval() -> ModuleType:
    return require_extra("pytrec_eval", "metrics", "Scoring retrieval")


def retrieval_scores(rankings: Sequence[Sequence[str]], relevance: Sequence[Mapping[str, int]]) -> dict[str, float]:
    """Return each metric's mean, from each query's ranked ids and the grades of its judged documents."""
    return {name: float(np.mean(values)) for name, values in each_querys_scores(rankings, relevance).items()}


def each_querys_scores(
    rankings: Sequence[Sequence[str]], relevance: Sequence[Mapping[str, int]]
) -> dict[str, list[float]]:
    # trec_eval is written in C, so it gets numbers in place of the user's ids.
    document_ids = {name for documents in (*rankings, *relevance) for name in documents}
    numbers = {name: str(number) for number, name in enumerate(document_ids)}
    qrels = {
        str(query): {numbers[name]: max(grade, 0) for name, grade in grades.items()}
        for query, grades in enumerate(relevance)
    }
    scores = {}
    for metric, (measure, depth) in _MEASURES.items():
        # It gets ranks in place of scores, or it would order ties by their ids.
        run = {
            str(query): {numbers[name]: -rank for rank, name in enumerate(ranking[:depth])}
            for query, ranking in enumerate(rankings)
        }
        by_query = trec_eval().RelevanceEvaluator(qrels, {measure}).evaluate(run)
        scores[metric] = [by_query.get(query, {}).get(measure, 0.0) for query in qrels]
    return scores
