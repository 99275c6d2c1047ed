import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import tree

from jbert.config import PretrainConfig
from jbert.data.hashing import random_bits, shuffled
from jbert.data.rows.masking import max_targets, target_counts
from jbert.data.rows.mixing import MixedRows
from jbert.data.rows.packing import PackedRows
from tests.support.helpers import SPECIALS, article_lengths, corpus_of, examples_in, numbered_tokenizer

TOKENIZER = numbered_tokenizer()
ARTICLES = corpus_of(article_lengths(400))


def rows_of(corpus, seq_len=128, seed=0, **settings):
    return PackedRows(corpus, TOKENIZER, PretrainConfig(**settings), seq_len, (seed,))


def spans(batch, row, span):
    """An example's A and B as places in a corpus whose tokens name themselves, after checking its layout."""
    ids, types = batch.tokens.ids[row, span], batch.tokens.type_ids[row, span]
    assert batch.tokens.positions[row, span].tolist() == list(range(len(ids)))
    assert (np.diff(types) >= 0).all()
    a, b = ids[types == 0], ids[types == 1]
    assert (a[0], a[-1], ids[-1]) == (TOKENIZER.cls_id, TOKENIZER.sep_id, TOKENIZER.sep_id)
    a, b = a[1:-1] - len(SPECIALS), b[:-1] - len(SPECIALS)
    for places in (a, b):
        assert (places >= 0).all()
        assert (np.diff(places) == 1).all()
    return a, b


def document_of(corpus, places):
    return np.searchsorted(corpus.sentences[corpus.documents], places, "right") - 1


def check_pairs(corpus, batch):
    """Returns the labels."""
    labels, starts = [], set(corpus.sentences.tolist())
    for row, slot, span in examples_in(batch):
        a, b = spans(batch, row, span)
        assert len(set(document_of(corpus, a))) == 1
        assert batch.target_positions["nsp"][row, slot] == span.start
        assert batch.weights["nsp"][row, slot] == bool(len(b))
        if len(b):
            assert {a[-1] + 1, b[0]} <= starts
            assert len(set(document_of(corpus, b))) == 1
            labels.append(batch.targets["nsp"][row, slot])
            assert (document_of(corpus, a[0]) != document_of(corpus, b[0])) == labels[-1]
            assert labels[-1] or b[0] == a[-1] + 1
    assert batch.weights["nsp"].sum() == len(labels)
    return labels


def test_positives_are_consecutive_negatives_span_two_documents_and_they_are_even():
    labels = check_pairs(ARTICLES, rows_of(ARTICLES)(np.arange(10_000)))[:10_000]
    assert len(labels) == 10_000
    assert np.mean(labels) == pytest.approx(0.5, abs=0.02)


def test_spans_are_whole_sentences_but_for_the_end_of_a_row():
    examples = rows_of(ARTICLES).examples(np.arange(2000))
    present = examples.a_length > 0
    too_long = np.diff(ARTICLES.sentences)[np.searchsorted(ARTICLES.sentences, examples.a_start, "right") - 1] > 125
    assert np.isin(examples.a_start, ARTICLES.sentences)[present & ~too_long].all()
    ends = np.where(examples.b_length > 0, examples.b_start + examples.b_length, examples.a_start + examples.a_length)
    is_followed = np.roll(present, -1, axis=1)
    assert np.isin(ends, ARTICLES.sentences)[is_followed].mean() > 0.97  # the rest made room for another document


def test_the_shape_of_b_does_not_give_the_label_away():
    examples = rows_of(ARTICLES).examples(np.arange(30_000))
    ends_sentence = np.isin(examples.b_start + examples.b_length, ARTICLES.sentences)
    for cue, tolerance in [(ends_sentence, 0.05), (examples.b_length, 2), (examples.lengths_with(1), 2)]:
        assert cue[examples.label == 0].mean() == pytest.approx(cue[examples.label == 1].mean(), abs=tolerance)


def test_one_example_in_ten_aims_short():
    corpus = corpus_of([[2] * 50_000] * 2)
    first_examples = rows_of(corpus).examples(np.arange(10_000)).lengths_with(1)[:, 0]
    assert (first_examples < 128).mean() == pytest.approx(0.1, abs=0.012)


@pytest.mark.parametrize(("seq_len", "least"), [(128, 0.97), (512, 0.99)])
def test_rows_are_full(seq_len, least):
    assert (rows_of(ARTICLES, seq_len)(np.arange(1000)).tokens.segment_ids > 0).mean() >= least


DOCUMENTS = st.lists(st.lists(st.integers(1, 4) | st.integers(1, 90), min_size=1, max_size=6), min_size=1, max_size=30)


@given(DOCUMENTS, st.integers(16, 80), st.booleans(), st.integers(0, 3), st.sampled_from([0, 0.1, 0.9]))
def test_any_corpus_packs_into_sound_rows_and_an_epoch_visits_every_document(lengths, seq_len, nsp, epoch, short):
    whole = corpus_of([[3], *lengths, [4]])
    corpus = whole._replace(documents=whole.documents[1:-1])  # as a split of a store is
    rows = rows_of(corpus, seq_len, nsp=nsp, short_rate=short)
    batch = rows(epoch * rows.rows_per_epoch + np.arange(rows.rows_per_epoch))
    visited, targets = set(), np.zeros(len(batch.tokens.ids))
    for row, _, span in examples_in(batch):
        a, b = spans(batch, row, span)
        assert set(document_of(corpus, b)) <= set(range(len(lengths)))
        visited |= set(document_of(corpus, a))
        targets[row] += target_counts(0.15, seq_len)[len(a) + len(b)]
    assert visited == set(range(len(lengths)))
    assert targets.max() <= max_targets(0.15, seq_len)
    assert ((batch.tokens.ids == TOKENIZER.pad_id) == (batch.tokens.segment_ids == 0)).all()
    if nsp:
        check_pairs(corpus, batch)
    else:
        assert (batch.weights, batch.tokens.type_ids.max()) == ({}, 0)


def test_the_tail_of_a_sentence_longer_than_a_row_is_seen():
    corpus = corpus_of([[150, 150], [150, 150]])
    assert set(rows_of(corpus, 32)(np.arange(3000)).tokens.ids.ravel()) >= set(corpus.tokens)


def test_a_row_depends_on_its_number_and_the_seed_alone():
    numbers = 10**11 + np.arange(16)
    together = rows_of(ARTICLES)(numbers)
    for host in range(4):
        host_rows = rows_of(ARTICLES)(numbers[host::4])
        tree.map(
            lambda part, whole, host=host: np.testing.assert_array_equal(part, whole[host::4]), host_rows, together
        )
    assert (rows_of(ARTICLES, seed=1)(numbers).tokens.ids != together.tokens.ids).mean() > 0.9


def test_pairs_are_drawn_afresh_each_epoch():
    rows = rows_of(ARTICLES)

    def pairs(epoch):
        examples = rows.examples(epoch * rows.rows_per_epoch + np.arange(rows.rows_per_epoch))
        return set(zip(examples.a_start[:, 0], examples.b_start[:, 0], strict=True))

    assert len(pairs(0) & pairs(1)) < 0.05 * len(pairs(0))


@given(st.integers(1, 3000), st.integers(0, 100))
def test_the_shuffle_is_a_permutation(size, seed):
    order = shuffled(np.arange(size), size, random_bits(np.full(size, seed)))
    assert sorted(order) == list(range(size))
    assert size < 500 or abs(np.corrcoef(order, np.arange(size))[0, 1]) < 0.2


def test_a_mix_keeps_its_weights_in_every_batch_and_skips_no_row():
    def source(tag):
        return lambda rows: np.stack([np.full(len(rows), tag), rows], axis=1)

    mix = MixedRows([source(0), source(1), source(2)], [6, 3, 1])
    drawn = np.concatenate([mix(np.arange(start, start + 100)) for start in range(0, 25_000, 100)])
    for batch in np.split(drawn[:, 0], 250):
        assert np.abs(np.bincount(batch) - [60, 30, 10]).max() <= 1
    for tag in range(3):
        source_rows = drawn[drawn[:, 0] == tag, 1]
        assert source_rows.tolist() == list(range(len(source_rows)))
    assert mix(np.array([20_011, 3])).tolist() == drawn[[20_011, 3]].tolist()
