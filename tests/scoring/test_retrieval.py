"""Exact search, BM25 and the retrieval metrics, against other libraries."""

import random

import bm25s
import numpy as np
import pytest
import sklearn.metrics
from sentence_transformers import SimilarityFunction

from jbert.config.recipe import SIMILARITIES
from jbert.data.retrieval.documents import Document
from jbert.scoring import nearest
from jbert.scoring.retrieval import retrieval_scores
from tests.support.helpers import NOUNS


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(nearest, "BLOCK", 8)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("similarity", SIMILARITIES)
def test_search_in_blocks_is_exact_and_of_equals_takes_the_earlier(similarity):
    draw = np.random.default_rng(0)
    queries, vectors = (
        np.float32(draw.integers(-9, 9, (16, 6))),
        np.tile(np.float32(draw.integers(-9, 9, (16, 6))), (2, 1)),
    )
    scorer = nearest.vector_scorer(queries, lambda texts: vectors[list(map(int, texts))], similarity)
    hits = nearest.nearest(scorer, (Document("", str(number)) for number in range(32)), 11)
    expected = SimilarityFunction.to_similarity_fn(similarity)(queries, vectors[:16]).numpy()
    expected = np.tile(expected, 2)
    order = np.argsort(-expected, axis=1, kind="stable")[:, :11]
    assert [[int(hit.document.text) for hit in query_hits] for query_hits in hits] == order.tolist()
    np.testing.assert_allclose(
        [[hit.score for hit in query_hits] for query_hits in hits], np.take_along_axis(expected, order, 1), atol=1e-5
    )
    np.testing.assert_allclose(
        nearest.paired_similarities(queries, vectors[:16], similarity), np.diag(expected), atol=1e-5
    )


@pytest.mark.usefixtures("small_blocks")
def test_bm25_is_lucenes():
    draw = random.Random(0)
    corpus, queries = ([draw.choices(NOUNS, k=draw.randint(1, most)) for _ in range(20)] for most in (30, 4))
    theirs = bm25s.BM25(k1=0.9, b=0.4, method="lucene")
    theirs.index(corpus, show_progress=False)
    texts = [", ".join(words).title() for words in corpus]
    ours = np.vstack(list(nearest.Bm25([" ".join([*words, "zebra"]) for words in queries], texts)(texts)))
    np.testing.assert_allclose(ours, [theirs.get_scores(words) for words in queries], atol=1e-5)


def test_terms_in_other_scripts():
    assert nearest.terms_of("Straße, हिन्दी ＢＥＲＴ模型好") == [
        "strasse",
        "हिन्दी",
        "bert",
        "模",
        "型",
        "好",
        "模型",
        "型好",
    ]


def test_the_metrics_against_scikit_learn_and_by_hand():
    draw = np.random.default_rng(0)
    grades, scores = draw.choice(4, (9, 150), p=[0.9, 0.05, 0.03, 0.02]), draw.random((9, 150))
    order = np.argsort(-scores, axis=1)
    relevance = [{f"é\0{n}": int(grade) for n, grade in enumerate(query_grades) if grade} for query_grades in grades]
    rankings = [[f"é\0{n}" for n in ranking] for ranking in order]
    is_hit = np.take_along_axis(grades, order, 1) > 0
    expected = {
        "ndcg@10": sklearn.metrics.ndcg_score(grades, scores, k=10),
        "mrr@10": np.mean(is_hit[:, :10].any(1) / (is_hit.argmax(1) + 1)),
        "recall@100": np.mean(is_hit[:, :100].sum(1) / is_hit.sum(1)),
    }
    assert retrieval_scores(rankings, relevance) == pytest.approx(expected)
    with_nothing_found = retrieval_scores([*rankings, []], [*relevance, {"a": 1}])
    assert with_nothing_found == pytest.approx({name: 0.9 * value for name, value in expected.items()})
