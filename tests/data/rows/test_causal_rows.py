"""The rows of decoders and of XLNet. Without a vocabulary's size, `corpus_of` makes each token name its place."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jbert.config import PermutationConfig
from jbert.data.rows.causal import CausalRows
from jbert.data.rows.packing import RowsWithMemory
from tests.support.helpers import article_lengths, corpus_of, examples_in, numbered_tokenizer

TOKENIZER = numbered_tokenizer(5000)
START, END = TOKENIZER.cls_id, TOKENIZER.sep_id
DOCUMENTS = st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=4), min_size=1, max_size=12)


def true_successors(corpus):
    """Every (input, target) of the corpus's documents."""
    bounds = corpus.sentences[corpus.documents]
    texts = [[START, *corpus.tokens[first:stop].tolist(), END] for first, stop in itertools.pairwise(bounds)]
    return {pair for text in texts for pair in itertools.pairwise(text)}


@given(DOCUMENTS, st.integers(16, 40), st.integers(0, 3))
def test_an_epoch_predicts_every_next_token_in_full_rows_whose_documents_are_apart(lengths, seq_len, epoch):
    corpus = corpus_of(lengths)
    rows = CausalRows(corpus, TOKENIZER, seq_len, (0,))
    batch = rows(epoch * rows.rows_per_epoch + np.arange(rows.rows_per_epoch))
    ids, targets = batch.tokens.ids, batch.targets["lm"]
    assert set(zip(ids.flat, targets.flat, strict=True)) == true_successors(corpus)
    assert ids.size - len(true_successors(corpus)) < seq_len
    assert batch.weights["lm"].all()
    for row, _, span in examples_in(batch):
        assert batch.tokens.positions[row, span].tolist() == list(range(span.stop - span.start))
        assert ids[row, span][1:].tolist() == targets[row, span][:-1].tolist()
        assert END not in ids[row, span]


@given(DOCUMENTS, st.integers(16, 40))
def test_a_control_code_opens_every_example_and_is_never_predicted(lengths, seq_len):
    corpus, opening = corpus_of(lengths), [4998, 4999, START]
    rows = CausalRows(corpus, TOKENIZER, seq_len, (0,), code="w4998 w4999")
    batch = rows(np.arange(rows.rows_per_epoch))
    for row, _, span in examples_in(batch):
        assert batch.tokens.ids[row, span][:3].tolist() == opening[: span.stop - span.start]
    assert set(batch.targets["lm"][batch.weights["lm"] > 0]) == {*corpus.tokens, END}


def test_a_row_depends_on_its_number_alone():
    rows = CausalRows(corpus_of(article_lengths(3)), TOKENIZER, 32, (0,))
    numbers = np.array([5, 10**9, 3])
    np.testing.assert_array_equal(rows(numbers).tokens.ids[1:], rows(numbers[1:]).tokens.ids)
    assert not np.array_equal(rows(numbers).tokens.ids, rows(numbers + rows.rows_per_epoch).tokens.ids)


def test_xlnets_examples_end_with_cls_and_the_memory_is_the_text_before_them():
    corpus = corpus_of(article_lengths(12, sentence=8, sentences=10))
    batch = RowsWithMemory(corpus, TOKENIZER, PermutationConfig(memory=20), 48, (0,))(np.arange(30))
    for row, _, span in examples_in(batch):
        ids, types = batch.tokens.ids[row, span], batch.tokens.type_ids[row, span]
        assert ids[-2:].tolist() == [END, START]
        assert types.tolist() == [*np.cumsum(np.append(False, ids[:-2] == END)), 2]
    assert (batch.tokens.type_ids == 1).any()
    firsts = corpus.tokens[corpus.sentences[corpus.documents[:-1]]]
    for first, ids, is_real in zip(batch.tokens.ids[:, 0], batch.memory.ids, batch.memory.segment_ids, strict=True):
        assert ids[is_real > 0].tolist() == list(range(max(firsts[firsts <= first].max(), first - 20), first))
        assert sorted(is_real) == is_real.tolist()
