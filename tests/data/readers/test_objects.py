import datasets
import numpy as np
import pandas as pd
import pyarrow
import pytest

from jbert.config import FieldConfig, ReadConfig
from jbert.data.labelled.tags import read_tags
from jbert.data.labelled.texts import read_rows, read_texts
from jbert.data.readers.objects import as_file
from jbert.data.readers.reader import Reader
from jbert.datasets.labelled import digest_of
from jbert.errors import UserError
from tests.support.experiments import ROWS, TAGGED

FORMS = [list, iter, pd.DataFrame, pyarrow.Table.from_pylist, datasets.Dataset.from_list]


def examples(rows, read=read_texts):
    return list(read([as_file(rows, "memory:train", "train")], FieldConfig(), True))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_examples(form):
    assert [(example.text, example.label) for example in examples(form(ROWS))] == [
        (row["text"], row["label"]) for row in ROWS
    ]
    assert [example.row for example in examples(form(ROWS), read_rows)] == ROWS
    assert digest_of(examples(form(TAGGED), read_tags)) == digest_of(examples(TAGGED, read_tags))


def test_a_data_set_keeps_its_class_names_and_the_order_that_it_was_given():
    rows = datasets.Dataset.from_list(ROWS).class_encode_column("label").select([3, 0, 1]).with_format("numpy")
    assert [(example.text, example.label) for example in examples(rows)] == [
        (ROWS[n]["text"], ROWS[n]["label"]) for n in (3, 0, 1)
    ]


def test_a_frames_own_types_are_read_as_plain_values():
    frame = pd.DataFrame({"text": ["A b.", "C d."], "label": pd.array([1, 0], "Int64")}, index=[7, 3])
    assert [example.label for example in examples(frame)] == ["1", "0"]
    assert [example.label for example in examples(frame.astype({"label": "category"}))] == ["1", "0"]
    arrays = pd.DataFrame([{name: np.array(values) for name, values in TAGGED[0].items()}])
    assert examples(arrays, read_tags)[0].tags == tuple(TAGGED[0]["tags"])
    frame.loc[3, "label"] = pd.NA
    with pytest.raises(UserError, match=r"record 2.*no label"):
        examples(frame)


@pytest.mark.parametrize("form", [list, tuple, np.array, pd.Series, pyarrow.array])
def test_texts_are_documents(form):
    texts = ["One. Two.", "Three."]
    file = as_file(form(texts), "memory:train", "train")
    assert list(Reader(ReadConfig()).documents(file)) == texts
    assert file.checksum != as_file(texts[::-1], "memory:train", "train").checksum


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "has no rows"),
        ([("A text.", "pos")], "Row 0 of `train`.*a dict such as"),
        ({"text": ["A."]}, "pyarrow.table"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), "a dict of train"),
        (datasets.Dataset.from_list(ROWS).to_iterable_dataset(), "is a stream"),
        ({"A.", "B."}, "is a set"),
        ([__file__], "lists files"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns `text`"),
    ],
)
def test_what_is_not_rows_is_refused(rows, message):
    with pytest.raises(UserError, match=message):
        as_file(rows, "memory:train", "train")
