import jax
import numpy as np
import pytest
import tokenizers

from jbert.config import PretrainConfig
from jbert.data.rows.masking import Masker
from jbert.data.rows.packing import PackedRows
from jbert.tokenizer import Tokenizer
from tests.support.helpers import SPECIALS, article_lengths, corpus_of, examples_in, numbered_tokenizer, tokenizer_of


def mask(corpus, tokenizer, seq_len, rows, seed=0, **settings):
    """The plain batch, the masked one, and where the targets are."""
    config = PretrainConfig(**settings)
    batch = PackedRows(corpus, tokenizer, config, seq_len, (0,))(np.arange(rows))
    masked = jax.device_get(jax.jit(Masker(config, tokenizer))(batch, jax.random.key(seed)))
    row, slot = masked.weights["mlm"].nonzero()
    places = masked.target_positions["mlm"][row, slot]
    np.testing.assert_array_equal(masked.targets["mlm"][row, slot], batch.tokens.ids[row, places])
    chosen = np.zeros(batch.tokens.ids.shape, bool)
    chosen[row, places] = True
    assert chosen.sum() == len(row)
    np.testing.assert_array_equal(masked.tokens.ids[~chosen], batch.tokens.ids[~chosen])
    return batch, masked, chosen


@pytest.mark.parametrize("seq_len", [128, 512])
def test_rates_over_a_million_packed_tokens(seq_len):
    tokenizer = numbered_tokenizer(2000)
    corpus = corpus_of(article_lengths(300), tokenizer.size)
    corpus.tokens[::1000] = tokenizer.unk_id
    batch, masked, chosen = mask(corpus, tokenizer, seq_len, 2**20 // seq_len)
    ordinary = batch.tokens.ids >= len(SPECIALS)
    assert chosen.sum() / ordinary.sum() == pytest.approx(0.15, abs=0.003)
    assert not (chosen & ~ordinary).any()

    shown, true = masked.tokens.ids[chosen], batch.tokens.ids[chosen]
    hidden, kept = shown == tokenizer.mask_id, shown == true
    assert [hidden.mean(), (~hidden & ~kept).mean(), kept.mean()] == pytest.approx([0.8, 0.1, 0.1], abs=0.01)
    assert (shown[~hidden] >= len(SPECIALS)).all()
    by_position = chosen[:, 1:-1].sum(0) / ordinary[:, 1:-1].sum(0)
    assert np.abs(by_position - 0.15).max() < 0.035


def test_each_example_gets_its_fixed_count_and_at_least_one():
    corpus = corpus_of(article_lengths(500, sentence=3, sentences=2), 100)
    batch, _, chosen = mask(corpus, numbered_tokenizer(), 128, 100)
    for row, _, span in examples_in(batch):
        tokens = (batch.tokens.ids[row, span] >= len(SPECIALS)).sum()
        assert chosen[row, span].sum() == max(1, (15 * tokens + 50) // 100)


def test_another_key_gives_other_masks():
    corpus = corpus_of(article_lengths(10), 100)
    first, second = (mask(corpus, numbered_tokenizer(), 64, 50, seed)[2] for seed in range(2))
    assert (first & second).sum() / first.sum() < 0.25


def unigram_tokenizer(pieces):
    return Tokenizer(tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, 0) for piece in pieces], 1)), "unigram")


@pytest.mark.parametrize(
    "tokenizer",
    [
        tokenizer_of([*SPECIALS, "un", "##fold", "##ing", "it"]),
        unigram_tokenizer([*SPECIALS, "▁un", "fold", "ing", "▁it"]),
    ],
    ids=["wordpiece", "sentencepiece"],
)
def test_whole_words_are_masked_whole_at_the_same_rate(tokenizer):
    corpus = corpus_of([[20] * 50] * 4)
    corpus = corpus._replace(tokens=np.resize([5, 6, 7, 8, 8], len(corpus.tokens)))
    batch, _, chosen = mask(corpus, tokenizer, 128, 1000, whole_word=True)
    continues = np.isin(batch.tokens.ids, [6, 7])
    np.testing.assert_array_equal(chosen[continues], np.roll(chosen, 1, axis=1)[continues])
    assert chosen.sum() / (batch.tokens.ids >= 5).sum() == pytest.approx(0.15, abs=0.003)
    assert chosen[continues].mean() > 0.13


@pytest.mark.parametrize(("random", "kept"), [(0, 0), (0, 0.15), (0.5, 0.2)])
def test_the_shares_of_random_and_kept_tokens_are_settings(random, kept):
    tokenizer, corpus = numbered_tokenizer(2000), corpus_of(article_lengths(30), 2000)
    batch, masked, chosen = mask(corpus, tokenizer, 64, 1000, random_share=random, kept_share=kept)
    shown, expected = masked.tokens.ids[chosen], [1 - random - kept, kept]
    actual = [(shown == tokenizer.mask_id).mean(), (shown == batch.tokens.ids[chosen]).mean()]
    assert actual == pytest.approx(expected, abs=0.015 if kept else 0)


@pytest.mark.parametrize("whole_word", [False, True])
def test_runs_of_n_words_are_masked_with_odds_of_one_in_n(whole_word):
    tokenizer = tokenizer_of([*SPECIALS, "un", "##fold"])
    corpus = corpus_of([[20] * 200] * 2)
    corpus = corpus._replace(tokens=np.resize([5, 6], len(corpus.tokens)))
    # At so low a rate, two runs seldom touch.
    settings = {"mask_rate": 0.03, "max_ngram": 3, "whole_word": whole_word, "nsp": False, "short_rate": 0}
    _, _, chosen = mask(corpus, tokenizer, 2002, 60, **settings)
    edges = np.flatnonzero(np.diff(chosen.ravel()))
    words = (edges[1::2] - edges[::2]) / (1 + whole_word)
    assert (words % 1 == 0).all()
    assert [(words == n).mean() for n in (1, 2, 3)] == pytest.approx([6 / 11, 3 / 11, 2 / 11], abs=0.04)


def test_runs_keep_each_examples_count_and_spare_the_special_tokens():
    tokenizer, corpus = numbered_tokenizer(), corpus_of(article_lengths(500, sentence=5, sentences=3), 100)
    corpus.tokens[::17] = tokenizer.unk_id
    batch, _, chosen = mask(corpus, tokenizer, 64, 200, max_ngram=4)
    ordinary = batch.tokens.ids >= len(SPECIALS)
    assert not (chosen & ~ordinary).any()
    for row, _, span in examples_in(batch):
        tokens = ordinary[row, span].sum()
        assert chosen[row, span].sum() == max(min(tokens, 1), (15 * tokens + 50) // 100)


def test_ids_and_offsets_scripts_without_spaces_count_as_words():
    assert unigram_tokenizer([*SPECIALS, "▁a", "b", "北京", "สิทธิ", ","]).starts_word[5:].tolist() == [1, 0, 1, 1, 1]
    assert tokenizer_of([*SPECIALS, "##b", "##の"]).starts_word[5:].tolist() == [0, 1]
