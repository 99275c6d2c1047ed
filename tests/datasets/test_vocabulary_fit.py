"""A new run is refused if its vocabulary would lose much of its text."""

from pathlib import Path

import pytest

from jbert.config.loading import read_config
from jbert.datasets.corpus import CorpusData
from jbert.errors import UserError
from tests.support.helpers import NOUNS, SPECIALS, VERBS, prose, succeeds, tokenizer_of

ENGLISH = [" ".join(story) for story in prose(20)]
ACCENTED = [text.replace("cat", "cät").replace("river", "řiver") for text in ENGLISH]
GREEK = [text.replace("the", "το") for text in ENGLISH]
CHINESE = [f"北京 首都 {'是 北京 ' * count}" for count in range(20)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JBERT_CACHE", str(tmp_path / "cache"))
    tokenizer_of([*SPECIALS, "the", ".", *NOUNS, *VERBS, *"北京首都是"]).save(tmp_path / "vocab")


def settings_for(documents):
    Path("text.txt").write_text("\n\n".join(documents))
    return {"data.train": "text.txt", "data.tokenizer": "vocab", "pretrain.nsp": False}


def check(settings):
    config = read_config("tiny", settings)
    data = CorpusData(config)
    data.check_vocabulary(config, data.given_tokenizer(config) or data.learn_tokenizer(config))


@pytest.mark.parametrize(("documents", "cause"), [(ACCENTED, "strips the accents from"), (GREEK, r"is \[UNK\]")])
def test_a_lossy_vocabulary_is_refused_and_a_learnt_one_is_not(documents, cause):
    with pytest.raises(UserError, match=rf"{cause}.*data\.tokenizer=None.*data\.any_vocabulary"):
        check(settings_for(documents))
    check(settings_for(documents) | {"data.tokenizer": None})


def test_a_few_foreign_words_are_fine():
    check(settings_for([*ENGLISH, "The cät sees the řiver, το 東京."]))


def test_with_init_accents_are_a_notice_and_unknown_text_is_refused(caplog):
    with caplog.at_level("INFO", "jbert"):
        check(settings_for(ACCENTED) | {"init": "model"})
    assert "strips the accents" in caplog.text
    with pytest.raises(UserError, match="Start from a model"):
        check(settings_for(GREEK) | {"init": "model"})


def test_a_store_is_judged_by_its_counts():
    settings = settings_for(GREEK) | {"data.train": "store", "data.tokenizer": None}
    succeeds("prepare", "--input=text.txt", "--output=store", "--tokenizer=vocab", "--workers=1")
    with pytest.raises(UserError, match=r"16\.7% of store is \[UNK\]"):
        check(settings)


def test_whole_words_need_a_vocabulary_that_keeps_their_borders():
    settings = settings_for(CHINESE)
    check(settings)
    with pytest.raises(UserError, match="cannot be masked whole"):
        check(settings | {"pretrain.whole_word": True})
    check(settings | {"pretrain.whole_word": True, "data.tokenizer": None})
