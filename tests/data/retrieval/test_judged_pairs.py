"""Only what matches is trained on as a match, and a score covers every judged query."""

import time

import pytest

from jbert.config import FieldConfig
from jbert.data.retrieval.beir import collection_of, find_beir
from jbert.data.retrieval.documents import read_documents
from jbert.data.retrieval.matches import Match, Matches, read_matches
from jbert.data.sources.find import find_files
from jbert.errors import UserError
from tests.support.embedders import json_lines
from tests.support.helpers import refusal, write_files

Q, P, N = "who paints", "the doctor paints", "a river runs"


def files_of(tmp_path, name, content):
    return find_files([str(write_files(tmp_path, {name: content}) / name)])


def matches_of(tmp_path, rows, **settings):
    return read_matches(files_of(tmp_path, "a.jsonl", json_lines(rows)), FieldConfig(**settings))


def scores_of(matches):
    assert matches.is_scored
    return [(example.pair, example.score) for example in matches.examples]


@pytest.mark.parametrize(
    ("name", "good", "bad", "scores"),
    [("kept", True, False, (1, 0)), ("ok", "Yes", "no", (1, 0)), ("x", 3, 1, (3, 1)), ("ce_score", 90, 12, (90, 12))],
)
def test_an_unknown_column_that_judges_is_refused_until_it_is_named(tmp_path, name, good, bad, scores):
    rows = [{"query": Q, "passage": P, name: good}] * 200 + [{"query": Q, "passage": N, name: bad}]
    with pytest.raises(UserError, match=f"--label-field={name} "):
        matches_of(tmp_path, rows)
    assert scores_of(matches_of(tmp_path, rows, label_field=name))[-2:] == [(P, scores[0]), (N, scores[1])]


def test_is_relevant_is_the_label_and_is_not_ignored_beside_negatives(tmp_path):
    rows = [{"query": Q, "passage": P, "is_relevant": 1}, {"query": Q, "passage": N, "is_relevant": 0}]
    assert scores_of(matches_of(tmp_path, rows)) == [(P, 1), (N, 0)]
    with pytest.raises(UserError, match="`is_relevant` may say"):
        matches_of(tmp_path, [row | {"negative": "the cat sleeps"} for row in rows])


def test_columns_that_only_describe_the_rows_are_no_labels(tmp_path):
    rows = [
        {"query": Q, "passage": P, "query_id": n % 2, "year": 2020 + n % 2, "source": ["wiki", "news"][n % 2]}
        for n in range(6)
    ]
    assert not matches_of(tmp_path, rows).is_scored
    scored_triplet = {"query": Q, "pos": [P], "neg": [N, N], "pos_scores": [9.5], "neg_scores": [0.5, -1.5]}
    assert [example[1:] for example in matches_of(tmp_path, [scored_triplet]).examples] == [(Q, P, (N, N), 1)]


def test_candidates_keep_their_scores(tmp_path):
    assert scores_of(matches_of(tmp_path, [{"query": Q, "document": [P, N], "scores": [9, -2]}])) == [(P, 9), (N, -2)]
    with pytest.raises(UserError, match="`logits` may say"):
        matches_of(tmp_path, [{"query": Q, "document": [P, N], "logits": [9, -2]}])
    with pytest.raises(UserError, match="line 1: `scores` and `document` differ in length"):
        matches_of(tmp_path, [{"query": Q, "document": [P, N], "scores": [9]}])
    with pytest.raises(UserError, match="a list or an object"):
        matches_of(tmp_path, [{"query": Q, "document": str([{"text": P, "score": 9}])}])


@pytest.mark.parametrize(
    "ids", [{"pos": [7, 8]}, {"pos": "[7, 8]"}, {"neg": ["doc-9"]}, {"query": "q1"}, {"pos": "https://example.com/a"}]
)
def test_ids_are_not_texts(tmp_path, ids):
    with pytest.raises(UserError, match=f"`{next(iter(ids))}` holds ids"):
        matches_of(tmp_path, [{"query": Q, "pos": P, "neg": N} | ids])


@pytest.mark.parametrize("short", [{"pos": "Paris"}, {"pos": "北京2008"}, {"pos": "CC(=O)c1ccccc1"}, {"answer": 42}])
def test_short_texts_are_not_ids(tmp_path, short):
    assert matches_of(tmp_path, [{"query": Q} | short]).examples


def test_negatives_may_first_appear_in_the_last_row(tmp_path):
    rows = [{"query": Q, "positive": P}] * 300 + [{"query": Q, "positive": P, "negative": N}]
    assert matches_of(tmp_path, rows).examples[-1].negatives == (N,)


def beir_with(tmp_path, qrels, queries=2, documents=2):
    files = {
        "queries.jsonl": json_lines([{"_id": f"q{n}", "text": f"{Q} {n}"} for n in range(queries)]),
        "corpus.jsonl": json_lines([{"_id": f"d,{n}", "text": f"{P} {n}"} for n in range(documents)]),
        "qrels/test.txt": qrels,
    }
    return find_beir([str(write_files(tmp_path, files))])


@pytest.mark.parametrize(
    "qrels",
    [
        "q0 0 d,0 2\nq1 0 d,1 1\n",
        "q0  Q0\td,0   2\r\n\r\nq1  Q0\td,1   1\r\n",
        "query-id corpus-id score\nq0 d,0 2\nq1 d,1 1\n",
        "q0\t0\td,0\t2\nq1\t0\td,1\t1\n",
    ],
)
def test_judgements_may_be_separated_by_any_white_space(tmp_path, qrels):
    beir = beir_with(tmp_path, qrels)
    assert beir.collection(beir.qrels.test, FieldConfig()).relevance == [{"d,0": 2}, {"d,1": 1}]


@pytest.mark.parametrize(("queries", "documents"), [(9, 10), (10, 9)])
def test_judgements_without_texts_are_refused_unless_they_may_be_skipped(tmp_path, queries, documents):
    beir = beir_with(tmp_path, "".join(f"q{n} 0 d,{n} 1\n" for n in range(10)), queries, documents)
    with pytest.raises(UserError, match=r"1 have no text.*--skip-bad-records"):
        beir.matches(beir.qrels.test, FieldConfig())
    assert len(beir.matches(beir.qrels.test, FieldConfig(skip_bad_records=True)).examples) == 9


def test_a_query_with_many_documents_takes_linear_time():
    matches = Matches([Match("", Q, f"text {n}", (f"text {n + 1}",)) for n in range(50_000)])
    start = time.process_time()
    (grades,) = collection_of(matches).relevance
    assert time.process_time() - start < 3  # copying the grades for each pair takes a minute
    assert (sum(grades.values()), len(grades)) == (50_000, 50_001)


@pytest.mark.parametrize(
    ("content", "texts"),
    [(f"id,text\n1,{P}\n2,{N}\n", [P, N]), (f"review, then sign\n{P}\n", ["review, then sign", P])],
)
def test_a_corpus_is_a_table_by_its_header_whatever_its_name(tmp_path, content, texts):
    assert [document.text for document in read_documents(files_of(tmp_path, "a.txt", content), FieldConfig())] == texts


def test_advice_about_the_queries_names_their_flag(tmp_path):
    write_files(tmp_path, {"a.csv": f"left,right\n{Q},{P}\n{Q} now,{N} here and there\n"})
    files = f"--corpus={tmp_path}/a.csv", f"--queries={tmp_path}/a.csv", f"--output={tmp_path}/hits.csv"
    assert "--query-field=NAME" in refusal("search", "--model=absent", *files)
