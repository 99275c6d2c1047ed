"""A table's first row is never lost, and a table that a command wrote reads back as it was."""

import pytest

from jbert.config import FieldConfig
from jbert.data.labelled.segments import Column, read_segments
from jbert.data.labelled.texts import read_texts
from jbert.data.retrieval.documents import read_documents
from jbert.data.sources.find import find_files
from jbert.errors import UserError
from jbert.storage.outputs import write_records
from tests.support.helpers import write_files


def files_of(tmp_path, name, content):
    return find_files([str(write_files(tmp_path, {name: content}) / name)])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "q9\tlast train\nq10\tcheap rooms\n"),
        ("a.csv", "PLAIN-1,last train\nPLAIN-23,cheap rooms\n"),
        ("a.txt", "5a8b57f2\tlast train\nc0ffee99\tcheap rooms\n"),
        ("a.tsv", "Nr\tFrage\nq1\tlast train\nq2\tcheap rooms\n"),
        ("a.tsv", "col1\tcol2\nq1\tlast train\nq2\tcheap rooms\n"),
    ],
)
def test_a_short_text_beside_an_id_is_no_header(tmp_path, name, content):
    files = files_of(tmp_path, name, content)
    assert [query.text for query in read_documents(files, FieldConfig(), True)] == ["last train", "cheap rooms"]
    assert name == "a.txt" or len(list(read_texts(files, FieldConfig(), False))) == 2


def test_a_first_query_of_one_word_may_be_a_usual_name(tmp_path):
    files = files_of(tmp_path, "a.tsv", "q1\trating\nq2\ttrains\n")
    assert list(read_documents(files, FieldConfig(), True)) == [("q1", "rating"), ("q2", "trains")]


def test_a_first_row_that_could_be_either_is_refused(tmp_path):
    files = files_of(tmp_path, "a.tsv", "north\tlast train\nsouth\tcheap rooms\n")
    with pytest.raises(UserError, match="could be a header"):
        list(read_documents(files, FieldConfig(), True))
    for name, count in [("2", 2), ("last train", 1)]:
        assert len(list(read_documents(files, FieldConfig(text_field=name), True))) == count


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_the_guard_against_formulas_is_not_read_as_text(tmp_path, suffix):
    texts = ["- milk", " =1+1", "'- quoted", "'Tis so", "-5", "'-5", '@a said "b"\nand left']
    write_records(path := tmp_path / f"a.{suffix}", ({"id": None, "text": text} for text in texts))
    assert "'- milk" in path.read_text()
    assert read_segments([Column("candidate", find_files([str(path)])[0], None, None)], [], []).systems == [texts]
