"""Learnt vocabularies keep joiners and word borders, and shorten sequences."""

import json
import random

import jax
import numpy as np
import pytest
import tokenizers
import transformers

from jbert.config import MlmConfig, VocabConfig
from jbert.data.rows.masking import Masker
from jbert.errors import UserError
from jbert.tokenizer import load_tokenizer
from jbert.tokenizer.learning import learn_tokenizer
from jbert.tokenizer.words import words_of
from jbert.types import TEXT, Batch, Tokens
from tests.support.helpers import SPECIALS, prose, tokenizer_of

all_kinds = pytest.mark.parametrize("kind", ["wordpiece", "sentencepiece", "bpe"])
ENGLISH = [" ".join(story) for story in prose(10)]
JOINED = ["نامه\u200cای", "क्\u200dष", "👩\u200d🔬"]
CHINESE = "我们 喜欢 图书馆 和 公园 的 春天 老师 学生 中华人民共和国".split()
THAI = "ฉัน ชอบ โรงเรียน และ สวน ของ นักเรียน".split()


def sentences(words, gap):
    draw = random.Random(0)
    return [gap.join(draw.choices(words, k=12)) for _ in range(60)]


def small_vocabulary(passages, kind):
    """It has so few pieces that words take several."""
    letters = len(set("".join(passages)))
    sizes = {"wordpiece": 2 * letters + 6, "sentencepiece": letters + 8, "bpe": 300}
    return learn_tokenizer(passages, VocabConfig(sizes[kind], kind))


def log_frequencies(tokenizer, passages):
    counts = np.bincount(tokenizer.encode_corpus(passages)[0], minlength=tokenizer.size) + 1
    return np.log(counts / counts.sum())


@all_kinds
def test_joiners_are_kept_here_and_in_transformers(tmp_path, kind):
    tokenizer = learn_tokenizer(ENGLISH + [f"\n\t  {word}\r\n" for word in JOINED] * 3, VocabConfig(300, kind))
    tokenizer.save(tmp_path)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for word in JOINED:
        ids = tokenizer.encode_corpus([word])[0].tolist()
        assert tokenizer.decode(ids) == word
        assert reference(word).input_ids[1:-1] == ids == load_tokenizer(tmp_path).ids_of([word])[0]
    if kind != "bpe":
        assert tokenizer.encode("c\xada\x00t\u200b\ufffd\nthe\tdog") == tokenizer.encode("cat the dog")


@pytest.mark.parametrize("kind", ["wordpiece", "sentencepiece"])
def test_english_keeps_berts_cleaning_and_ignores_indents(kind):
    tokenizer = learn_tokenizer(ENGLISH, VocabConfig(80, kind))
    cleaner, _ = tokenizer.description["normalizer"]["normalizers"]
    assert (cleaner["clean_text"], cleaner["handle_chinese_chars"]) == (True, kind == "wordpiece")
    indented = ["\n\n", *(f"\n\t  {passage}\r\n" for passage in ENGLISH)]
    assert learn_tokenizer(indented, VocabConfig(80, kind)).fingerprint == tokenizer.fingerprint


@pytest.mark.parametrize(("letters", "length"), [("ACGT", 250), ("ACGT", 30), ("ACDEFGHIKLMNPQRSTVWY", 180)])
def test_sequences_are_as_short_as_with_the_librarys_own_wordpiece(letters, length):
    draw = random.Random(0)
    train, unseen = (["".join(draw.choices(letters, k=length)) for _ in range(n // length)] for n in (15_000, 5000))
    reference = tokenizers.Tokenizer(tokenizers.models.WordPiece())
    reference.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(".{100}"), "isolated")  # its limit
    # The trainer breaks ties by the ids of these pieces, which it would otherwise number in a random order.
    first_pieces = [*SPECIALS, *(f"##{letter}" for letter in letters)]
    trainer = tokenizers.trainers.WordPieceTrainer(vocab_size=300, special_tokens=first_pieces, show_progress=False)
    reference.train_from_iterator(train, trainer)
    tokenizer = learn_tokenizer(train, VocabConfig(300, cased=True))
    ids = tokenizer.encode_corpus(unseen)[0]
    assert tokenizer.unk_id not in ids
    assert len(ids) <= sum(len(reference.encode(sequence).ids) for sequence in unseen)
    assert learn_tokenizer(train, VocabConfig(300, cased=True)).fingerprint == tokenizer.fingerprint


@all_kinds
@pytest.mark.parametrize("words", [CHINESE, THAI])
def test_a_texts_own_words_are_found_and_others_are_not_claimed(kind, words):
    spaced, unspaced = sentences(words, " "), sentences(words, "")
    tokenizer = small_vocabulary(spaced, kind)
    starts, are_whole = words_of(tokenizer, log_frequencies(tokenizer, spaced))
    ids = tokenizer.encode_corpus([f" {spaced[0]}"])[0]
    assert [tokenizer.decode(word).strip() for word in np.split(ids, np.flatnonzero(starts[ids]))[1:]] == spaced[
        0
    ].split()
    assert are_whole
    assert len(ids) > 12

    tokenizer = small_vocabulary(unspaced, kind)
    starts, are_whole = words_of(tokenizer, log_frequencies(tokenizer, unspaced))
    assert not are_whole
    assert (starts == tokenizer.starts_word).all()


def test_chinese_words_are_masked_whole():
    spaced, config = sentences(CHINESE, " "), MlmConfig(whole_word=True)
    tokenizer = small_vocabulary(spaced, "wordpiece")
    masker = Masker(config, tokenizer, log_frequencies(tokenizer, spaced))
    ids = tokenizer.encode_corpus(spaced)[0][None, :512].astype(np.int32)
    batch = jax.jit(masker)(Batch({TEXT: Tokens(ids, 0 * ids, 0 * ids, 0 * ids + 1)}, {}, {}, {}), jax.random.key(0))
    chosen = np.isin(np.arange(512), batch.target_positions["mlm"][batch.weights["mlm"] > 0])
    inner = np.flatnonzero([tokenizer.pieces[index].startswith("##") for index in ids[0]])
    assert chosen[inner].any()
    assert (chosen[inner] == chosen[inner - 1]).all()

    published = tokenizer_of([*SPECIALS, *sorted(set("".join(CHINESE)))])
    assert (masker.units, Masker(config, published, log_frequencies(published, spaced)).units) == (
        "whole words",
        "tokens",
    )


def test_a_chinese_name_in_english_text_leaves_the_words_whole():
    tokenizer = learn_tokenizer([*ENGLISH, "the 东京 river"], VocabConfig(100))
    assert words_of(tokenizer, log_frequencies(tokenizer, [*ENGLISH, "the 东京 river"])).are_whole


def test_cutting_texts_at_their_start_is_refused(tmp_path):
    tokenizer_of(SPECIALS).save(tmp_path)
    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"truncation_side": "left"}))
    with pytest.raises(UserError, match='"truncation_side" to "right"'):
        load_tokenizer(tmp_path)
    settings.write_text(settings.read_text().replace("left", "right"))
    load_tokenizer(tmp_path)
