"""A new run is refused if its vocabulary would lose much of its text."""

import random
from pathlib import Path

import pytest

from jbert.config.loading import read_config
from jbert.datasets.corpus import CorpusData
from jbert.errors import UserError
from jbert.training.workdir import Workdir
from tests.support.helpers import NOUNS, SPECIALS, VERBS, flags, prose, refusal, succeeds, tokenizer_of

ENGLISH = [" ".join(story) for story in prose(20)]
ACCENTED = [text.replace("cat", "cät").replace("river", "řiver") for text in ENGLISH]
GREEK = [text.replace("the", "το") for text in ENGLISH]
CHINESE = [f"北京 首都 {'是 北京 ' * count}" for count in range(20)]
DNA = ["".join(random.Random(seed).choices("ACGT", k=300)) for seed in range(20)]
TRAIN = ["train", "--config=tiny", "--workdir=run"]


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


def test_train_and_check_refuse_unless_the_user_insists_or_the_run_has_begun(monkeypatch):
    command = [*TRAIN, *flags(settings_for(ACCENTED))]
    assert refusal(*command) == refusal(*command, "--check")
    succeeds(*command, "--check", "--config.data.any_vocabulary=true")
    succeeds(*command, "--check", "--config.data.tokenizer=None")
    monkeypatch.setattr(Workdir, "has_checkpoint", True)
    monkeypatch.setattr(Workdir, "config", lambda _: read_config("tiny", settings_for(ACCENTED)))
    monkeypatch.setattr(Workdir, "tokenizer", lambda _: tokenizer_of(SPECIALS))
    monkeypatch.setattr("jbert.runs.resolve.with_stored_values", lambda given, _: given)
    monkeypatch.setattr("jbert.runs.resolve.with_extensions", lambda config, _: config)
    succeeds(*command, "--check")


def test_unknown_text_beyond_the_sample_is_refused_before_compiling(monkeypatch):
    monkeypatch.setattr("jbert.datasets.vocabulary_fit._SAMPLED_CHARACTERS", 48)
    assert "is [UNK]" in refusal(*TRAIN, *flags(settings_for(ENGLISH[:3] + GREEK)))


def test_sequences_have_no_words_to_mask_whole():
    settings = settings_for(DNA) | {"data.tokenizer": None, "vocab.size": 100, "pretrain.whole_word": True}
    assert "whole_word=false" in refusal(*TRAIN, *flags(settings))
