"""`fit` tells a list of paths from a list of texts."""

import pytest

import jbert
from jbert.runs import fit as training
from tests.support.helpers import write_files


@pytest.fixture
def data_of(tmp_path, monkeypatch):
    def stop(user_config, *_):
        raise InterruptedError(user_config.config.data.train)

    def data(rows):
        with pytest.raises(InterruptedError) as stopped:
            jbert.fit("tiny", tmp_path / "run", train=rows)
        return tuple(stopped.value.args[0])

    monkeypatch.chdir(write_files(tmp_path, {"news/a.txt": "A text.", "old books/b.txt": "A text."}))
    monkeypatch.setattr(training, "fit", stop)
    return data


@pytest.mark.parametrize("paths", [["news", "old books"], ["news", "misspelt"], ["news/*.txt", "absent.jsonl"]])
def test_a_list_of_paths_is_the_data(data_of, paths):
    assert [path.endswith(given) for path, given in zip(data_of(paths), paths, strict=True)] == [True, True]


@pytest.mark.parametrize("texts", [["news", "It rains.", "and/or"], ["1/2/2020", "3/4/2021"], [{"text": "news"}]])
def test_a_list_of_texts_stays_one(data_of, texts):
    assert data_of(texts) == ("memory:train",)
