"""Sentence-order pairs, and pairs with two separators."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jbert.config import PretrainConfig
from jbert.config.loading import read_config
from jbert.data.corpus.corpora import _check_has_pairs
from jbert.data.rows.masking import max_targets, target_counts
from jbert.data.rows.packing import PackedRows
from jbert.data.rows.sequences import join
from jbert.errors import UserError
from jbert.tokenizer import Tokenizer
from jbert.tokenizer.tokenizer import wordpiece_backend
from tests.data.rows.test_packing import ARTICLES, DOCUMENTS, document_of, rows_of
from tests.support.helpers import SPECIALS, corpus_of, examples_in

TOKENIZERS = [Tokenizer(wordpiece_backend(SPECIALS, None, None), "", pair_separators=count) for count in (1, 2)]


@given(DOCUMENTS, st.integers(16, 80), st.sampled_from(TOKENIZERS), st.sampled_from(["nsp", "sop"]))
def test_any_corpus_gives_sound_pairs_laid_out_as_a_users_texts_are(lengths, seq_len, tokenizer, head):
    corpus, config = corpus_of(lengths), PretrainConfig(nsp=head == "nsp", sop=head == "sop")
    rows = PackedRows(corpus, tokenizer, config, seq_len, (0,))
    batch = rows(np.arange(rows.rows_per_epoch))
    visited, targets = set(), np.zeros(len(batch.tokens.ids))
    assert set(batch.targets) == set(batch.weights) == set(batch.target_positions) == {head}
    for row, slot, span in examples_in(batch):
        ids, types = batch.tokens.ids[row, span], batch.tokens.type_ids[row, span]
        a, b = (ids[(types == kind) & (ids >= len(SPECIALS))] for kind in (0, 1))
        expected = join(tokenizer, a, b if len(b) else None)
        assert (ids.tolist(), (types == 0).sum()) == (expected.ids.tolist(), expected.second)
        assert (batch.target_positions[head][row, slot], batch.weights[head][row, slot]) == (span.start, bool(len(b)))
        visited |= set(document_of(corpus, a - len(SPECIALS)))
        targets[row] += target_counts(0.15, seq_len)[len(a) + len(b)]
        if head == "sop" and len(b):
            earlier, later = (b, a) if batch.targets[head][row, slot] else (a, b)
            places = np.concatenate([earlier, later]) - len(SPECIALS)
            assert (np.diff(places) == 1).all()
            assert len(set(document_of(corpus, places))) == 1
            assert {places[0], places[len(earlier)], places[-1] + 1} <= set(corpus.sentences)
    assert visited == set(range(len(lengths)))
    assert targets.max() <= max_targets(0.15, seq_len)


def test_spans_are_swapped_half_of_the_time_and_their_shape_does_not_tell():
    examples = rows_of(ARTICLES, nsp=False, sop=True).examples(np.arange(30_000))
    is_pair = examples.label >= 0
    a_start, a_length, b_start, b_length, label = (part[is_pair] for part in examples)
    assert label.mean() == pytest.approx(0.5, abs=0.01)
    assert examples.lengths_with(1).sum() / (30_000 * 128) > 0.97
    assert is_pair.any(axis=1).mean() > 0.9

    def sentence_at(tokens):
        return np.diff(ARTICLES.sentences)[np.searchsorted(ARTICLES.sentences, tokens, "right") - 1]

    firsts = sentence_at(a_start), sentence_at(b_start)
    lasts = sentence_at(a_start + a_length - 1), sentence_at(b_start + b_length - 1)
    for of_a, of_b in [(a_length, b_length), firsts, lasts]:
        assert ((of_a > of_b) == label).mean() == pytest.approx(0.5, abs=0.02)


def store_of(documents, sentences):
    return SimpleNamespace(manifest={"documents": documents, "sentences": sentences})


def test_one_document_is_enough_for_sentence_order_and_lone_sentences_are_not():
    corpus = corpus_of([[5] * 100])
    _check_has_pairs(store_of(1, 100), "book", "sop")
    assert rows_of(corpus, nsp=False, sop=True)(np.arange(4)).weights["sop"].sum() >= 4
    with pytest.raises(UserError, match=r"single document.*nsp=false"):
        _check_has_pairs(store_of(1, 100), "book", "nsp")
    with pytest.raises(UserError, match=r"sentence-order prediction needs.*sop=false"):
        _check_has_pairs(store_of(2, 2), "titles", "sop")


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_electras_examples_are_two_consecutive_segments_of_about_one_length(tokenizer):
    corpus, config = corpus_of([[20] * 400] * 5), read_config("electra", {}).pretrain
    rows = PackedRows(corpus, tokenizer, config, 512, (0,))
    examples = rows.examples(np.arange(3000))
    assert examples.lengths_with(tokenizer.pair_separators).sum(axis=1).max() <= 512
    a_start, a_length, b_start, b_length, _ = (part[examples.lengths_with(1) > 500] for part in examples)
    assert (b_length > 0).mean() == pytest.approx(0.9, abs=0.02)
    assert (b_start == a_start + a_length).all()
    # The sentence that crosses the middle goes to either side.
    lengths, counts = np.unique(a_length[b_length > 0], return_counts=True)
    assert (lengths.tolist(), counts[0] / counts.sum()) == ([240, 260], pytest.approx(0.5, abs=0.03))
    assert (rows(np.arange(4)).tokens.type_ids.any(), rows(np.arange(4)).targets) == (True, {})
