import csv
import gzip
import io
import json

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from jbert.data.labelled.texts import read_texts
from jbert.errors import UserError

A, B = '" Rain fell all day , she said .', 'It was "wet"'
GLUE = {
    "SST-2": ("sentence\tlabel\n", f"{A}\t1\n", (None, A, None, "1")),
    "CoLA": ("", f"gj04\t0\t*\t{A}\n", (None, A, None, "0")),
    "MRPC": ("\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n", f"1\t7\t8\t{A}\t{B}\n", (None, A, B, "1")),
    "QQP": ("id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n", f"5\t7\t8\t{A}\t{B}\t0\n", ("5", A, B, "0")),
    "QNLI": ("index\tquestion\tsentence\tlabel\n", f"5\t{A}\t{B}\tentailment\n", ("5", A, B, "entailment")),
    "STS-B": ("index\told_index\tsentence1\tsentence2\tscore\n", f"5\t9\t{A}\t{B}\t3.800\n", ("5", A, B, "3.800")),
    "MNLI": (
        "index\tpairID\tsentence1_parse\tsentence1\tsentence2\tlabel1\tgold_label\n",
        f"5\t9e\t(S)\t{A}\t{B}\tentailment\tneutral\n",
        ("5", A, B, "neutral"),
    ),
}


@pytest.mark.parametrize(("header", "row", "expected"), GLUE.values(), ids=GLUE)
def test_glue_layouts_lose_no_row_or_quote(read, header, row, expected):
    examples = read(read_texts, "dev.tsv", header + row * 3)
    assert [example[1:] for example in examples] == [expected] * 3
    assert examples[0].place.endswith(f"dev.tsv, line {1 + bool(header)}")


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t"), ("a.txt.gz", "\t")])
def test_quoted_tables(read, name, delimiter, quoting):
    rows = [("Zoë " * 30_000, "a")] * 3 + [(B, "b"), ("two\nlines;\tand, more", "a"), ("", "b")]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, quoting=quoting).writerows([("Review Text", "Sentiment"), *rows])
    content = gzip.compress(buffer.getvalue().encode()) if name.endswith("gz") else buffer.getvalue()
    assert [(example.text, example.label) for example in read(read_texts, name, content)] == rows


def test_a_file_without_a_header(read, caplog):
    content = "question,Why does it rain so much here?\nanswer,It is near the sea\n"
    for settings in ({}, {"text_field": "2", "label_field": "1"}):
        assert [example.label for example in read(read_texts, "a.csv", content, **settings)] == ["question", "answer"]
    assert "no header row" in caplog.text


def test_json_labels_are_text(read):
    records = [{"text": "x", "label": label} for label in (1, 2.5, True, ["a", 3], [])]
    by_column = {name: {str(n): record[name] for n, record in enumerate(records)} for name in ("text", "label")}
    wrapped = ({"version": 1, "data": records, "more": 2}, {"name": "mine", "rows": records})
    for content in (records, *map(json.dumps, (records, by_column, *wrapped))):
        labels = [example.label for example in read(read_texts, "a.json", content)]
        assert labels == ["1", "2.5", "true", ("a", "3"), ()]


@pytest.mark.parametrize("write", [pyarrow.parquet.write_table, pyarrow.feather.write_feather])
def test_class_names_come_from_hugging_face_metadata(read, write):
    features = {"label": {"_type": "ClassLabel", "names": ["bad", "good"]}}
    columns = {"text": list("xyz"), "label": [1, 0, -1], "at": pyarrow.array([1, 2, 3], pyarrow.timestamp("ns"))}
    buffer = io.BytesIO()
    write(pyarrow.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})}), buffer)
    assert [example.label for example in read(read_texts, "a", buffer.getvalue(), skip_bad_records=True)] == [
        "good",
        "bad",
    ]
    with pytest.raises(UserError, match="row 3: no label"):
        read(read_texts, "a", buffer.getvalue())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "One, two\n\nthree\n"),
        ("a.csv", 'text\n"One, two"\n\nthree\n'),
        ("a.csv", 'id,text\n1,"One, two"\n,\n3,three\n'),
        ("a.jsonl", [{"text": "One, two"}, {"text": None}, "three"]),
    ],
)
def test_no_unlabelled_input_is_dropped(read, name, content):
    examples = read(read_texts, name, content, labelled=False, label_field="absent")
    assert [example[2:] for example in examples] == [(text, None, None) for text in ("One, two", "", "three")]


def test_only_labelled_records_are_skipped(read, caplog):
    content = '{"text": "x", "label": 1}\n{"text": "y"}\n{"te\n'
    assert len(read(read_texts, "a.jsonl", content, skip_bad_records=True)) == 1
    assert "skipped 1 (no label)" in caplog.text
    with pytest.raises(UserError, match=r"line 3: not valid JSON, or cut short. Mend it.$"):
        read(read_texts, "a.jsonl", content, labelled=False, skip_bad_records=True)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("review,comment,label\nx,y,1\n", {}, "review, comment.*text_field"),
        ("text,label,label\nx,1,2\n", {}, "several columns.*label_field"),
        ("index,sentence\n0,x\n", {}, "no column for the label. Its columns are: index, sentence.*label_field"),
        ("text,label\nx,1\n", {"pair_field": "other"}, "no column `other`.*pair_field"),
        ("text,label\nx,1\ny,\n", {}, "line 3: no label.*skip_bad_records"),
        ("hello\nworld\n", {}, "could be a header or an example"),
    ],
)
def test_refusals_name_the_cause_and_the_fix(read, content, settings, message):
    with pytest.raises(UserError, match=message):
        read(read_texts, "a.csv", content, **settings)
