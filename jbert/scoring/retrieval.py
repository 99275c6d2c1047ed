"""nDCG, reciprocal rank and recall, by trec_eval."""

from collections.abc import Mapping, Sequence
from types import ModuleType

import numpy as np

from jbert.errors import UserError

DEPTH = 100
_MEASURES = {"ndcg@10": ("ndcg_cut_10", 10), "mrr@10": ("recip_rank", 10), "recall@100": (f"recall_{DEPTH}", DEPTH)}
METRICS = tuple(_MEASURES)


def trec_eval() -> ModuleType:
    try:
        import pytrec_eval
    except ModuleNotFoundError:
        raise UserError(
            "Scoring retrieval needs trec_eval, which on Linux for Arm must be compiled. "
            "With a C compiler at hand, run `uv pip install pytrec-eval-terrier`."
        ) from None
    return pytrec_eval


def retrieval_scores(rankings: Sequence[Sequence[str]], relevance: Sequence[Mapping[str, int]]) -> dict[str, float]:
    """The means over the queries, from each one's ids, the best first, and its judged documents' grades."""
    return {name: float(np.mean(values)) for name, values in each_querys_scores(rankings, relevance).items()}


def each_querys_scores(
    rankings: Sequence[Sequence[str]], relevance: Sequence[Mapping[str, int]]
) -> dict[str, list[float]]:
    # trec_eval is written in C, so it gets numbers in place of the user's ids.
    names = {name: str(n) for n, name in enumerate({name for own in (*rankings, *relevance) for name in own})}
    qrels = {str(n): {names[name]: max(grade, 0) for name, grade in own.items()} for n, own in enumerate(relevance)}
    scores = {}
    for metric, (measure, depth) in _MEASURES.items():
        # Ranks in place of scores, or it would order equals by their ids.
        run = {str(n): {names[name]: -rank for rank, name in enumerate(own[:depth])} for n, own in enumerate(rankings)}
        found = trec_eval().RelevanceEvaluator(qrels, {measure}).evaluate(run)
        scores[metric] = [found.get(query, {}).get(measure, 0.0) for query in qrels]
    return scores
