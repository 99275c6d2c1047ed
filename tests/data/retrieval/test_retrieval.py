"""Pairs, triplets, scored pairs and BEIR folders, as people have them; and crops of plain text."""

import shutil

import numpy as np
import pytest

from jbert.config import DataConfig, FieldConfig
from jbert.data.retrieval.beir import find_beir
from jbert.data.retrieval.documents import read_documents
from jbert.data.retrieval.matches import holds_pairs, read_matches
from jbert.data.retrieval.splits import read_match_splits
from jbert.data.rows.match_rows import Crops
from jbert.data.sources.find import find_files
from jbert.errors import UserError
from tests.support.embedders import json_lines, topic_pairs, write_beir
from tests.support.helpers import corpus_of, numbered_tokenizer, write_files

Q, P, N, M = "who paints", "the doctor paints", "a river runs", "the cat sleeps"


def files_of(tmp_path, name, content):
    return find_files([str(write_files(tmp_path, {name: content}) / name)])


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", f"id,question,answer\n1,{Q},{P}\n", [(Q, P, (), 1)]),
        ("a.csv", f"negative_2;Positive;Anchor;negative_1\n{N};{P};{Q};{M}\n", [(Q, P, (N, M), 1)]),
        ("a.txt", f"{Q}\t{P}\t{N}\n{Q}\t{M}\t{N}\n", [(Q, P, (N,), 1), (Q, M, (N,), 1)]),
        ("a.jsonl", json_lines([{"query": Q, "pos": [P, M], "neg": [N]}]), [(Q, P, (N,), 1), (Q, M, (N,), 1)]),
        ("a.tsv", f"{Q}\t{P}\t4.5\n{Q}\t{N}\t0\n", [(Q, P, (), 4.5), (Q, N, (), 0)]),
        ("a.csv", f"sentence1;sentence2;score\n{Q};{P};4,5\n{Q};{N};0,25\n", [(Q, P, (), 4.5), (Q, N, (), 0.25)]),
        ("a.csv", f"query,passage,relevant\n{Q},{P},TRUE\n{Q},{N},FALSE\n", [(Q, P, (), 1), (Q, N, (), 0)]),
        (
            "a.csv",
            f"premise,hypothesis,label\n{Q},{M},neutral\n{Q},{P},entailment\n{Q},{N},contradiction\n{Q},{M},-\n",
            [(Q, P, (N,), 1)],
        ),
    ],
)
def test_layouts(tmp_path, name, content, expected):
    files = files_of(tmp_path, name, content)
    matches = read_matches(files, FieldConfig())
    assert holds_pairs(files, FieldConfig())
    assert [example[1:] for example in matches.examples] == expected
    assert matches.is_scored == any(score != 1 for *_, score in expected)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (f"premise,hypothesis,label\n{Q},{P},0\n{Q},{N},2\n", "do not say which are entailed"),
        (f"query,document,label\n{Q},{P},good\n{Q},{N},bad\n", "`good` is not a number"),
        (f"query,document,label\n{Q},{P},0\n{Q},{N},0\n", "Pass some that match"),
        (f"query,document\n{Q},{P}\n{Q},\n", "`document` is empty"),
        (f"left,right\n{Q},{P}\n{M},{N}\n", "needs text_field and pair_field"),
        (f"query,remark\n{Q},{P}\n", "no column for the document"),
    ],
)
def test_refusals(tmp_path, content, complaint):
    with pytest.raises(UserError, match=complaint):
        read_matches(files_of(tmp_path, "a.csv", content), FieldConfig())


def test_a_column_that_may_say_which_rows_match_is_refused(tmp_path):
    files = files_of(tmp_path, "a.csv", f"query,document,clicked\n{Q},{P},1\n{Q},{N},0\n")
    with pytest.raises(UserError, match="--label-field=clicked"):
        read_matches(files, FieldConfig())
    assert not read_matches(files, FieldConfig(label_field="none")).is_scored
    assert read_matches(files, FieldConfig(label_field="clicked")).is_scored


@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.txt", f"{P}\n\n{N}\n", [("line 1", P), ("line 3", N)]),
        (
            "a.jsonl",
            json_lines([{"_id": 7, "title": Q, "text": P}, {"_id": 8, "title": None, "text": N}]),
            [("7", f"{Q} {P}"), ("8", N)],
        ),
        ("a.tsv", f"007\t{P}\n008\t{N}\n", [("007", P), ("008", N)]),
    ],
)
def test_one_column_of_text_is_documents_and_no_pairs(tmp_path, name, content, documents):
    files = files_of(tmp_path, name, content)
    assert not holds_pairs(files, FieldConfig())
    assert [(doc.id.rpartition(", ")[2], doc.text) for doc in read_documents(files, FieldConfig())] == documents


def test_a_beir_folder_trains_on_its_training_judgements_alone_even_from_a_zip(tmp_path):
    folder = write_beir(tmp_path / "beir", pairs := topic_pairs(60))
    (folder / "qrels/train.tsv").write_text((folder / "qrels/train.tsv").read_text() + "q20\td0\t0\n")
    for path in (str(folder), shutil.make_archive(f"{tmp_path}/beir", "zip", tmp_path, "beir")):
        train, held_out = read_match_splits(DataConfig(train=(path,)))
        examples = train.examples + held_out["held_out"].examples
        assert sorted(example[1:3] for example in examples) == sorted(pairs[20:])
        assert [example[1:4] for example in examples if example.negatives] == [(*pairs[20], (pairs[0][1],))]
    with pytest.raises(UserError, match="has no validation split"):
        read_match_splits(DataConfig(train=(str(folder),), eval=(str(folder),)))
    (folder / "qrels/train.tsv").unlink()
    with pytest.raises(UserError, match="only a test split"):
        read_match_splits(DataConfig(train=(str(folder),)))
    assert len(read_match_splits(DataConfig(train=(f"{folder}/qrels/test.tsv",), keep_overlap=True))[0].corpus) == 60


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        ("corpus.jsonl", '"d', '"x', "20 have no text in .*corpus"),
        ("queries.jsonl", '"_id"', '"number"', "20 have no text in .*queries"),
        ("corpus.jsonl", '"d11"', '"d12"', "the id d12 twice"),
        ("qrels/test.tsv", "d3\t1", "d3\t0.5", "not a whole number"),
        ("qrels/test.tsv", "\t1\n", "\t0\n", "judges no document"),
    ],
)
def test_ids_and_grades_that_do_not_fit_are_refused(tmp_path, file, old, new, complaint):
    folder = write_beir(tmp_path, topic_pairs(30))
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    beir = find_beir([str(folder)])
    with pytest.raises(UserError, match=complaint):
        beir.matches(beir.qrels.test, FieldConfig())


def test_an_epoch_of_crops_visits_every_passage_and_a_row_depends_on_its_number_alone():
    crops = Crops(corpus_of([[30, 45], [3], [8], [32]]), numbered_tokenizer(200), 32, (0,))
    assert crops.count == 5
    pairs = crops.pairs(np.arange(50))
    epoch = np.sort(np.concatenate([passage for passage, *_ in pairs[5:10]]))
    np.testing.assert_array_equal(epoch, np.delete(np.arange(118), [75, 76, 77]) + 5)
    for passage, query, document in pairs:
        assert {*query, *document} <= set(passage)
        assert 0 < len(query) <= len(document) == len(passage) // 2 - len(query)
    assert len({tuple(query) for _, query, _ in pairs}) > 40
    for alone, together in zip(crops.pairs(np.array([33]))[0], pairs[33], strict=True):
        np.testing.assert_array_equal(alone, together)
