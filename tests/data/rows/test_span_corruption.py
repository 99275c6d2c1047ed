import numpy as np
import pytest

from jbert.config import SpanCorruptionConfig
from jbert.data.rows.span_corruption import CorruptedRows
from jbert.tokenizer.markers import SENTINELS
from tests.support.helpers import corpus_of, numbered_tokenizer


@pytest.mark.parametrize("seq_len", [32, 512])
@pytest.mark.parametrize("sentence_lengths", [[[3000]], [[5], [700, 31, 2000], [9, 9]]])
def test_each_epoch_covers_a_long_paragraph(sentence_lengths, seq_len):
    corpus, tokenizer = corpus_of(sentence_lengths), numbered_tokenizer(3005).with_special(SENTINELS)
    rows = CorruptedRows(corpus, tokenizer, SpanCorruptionConfig(), seq_len, (0,))
    for epoch in range(2):
        batch = rows(epoch * rows.rows_per_epoch + np.arange(rows.rows_per_epoch))
        assert np.isin(corpus.ids, np.append(batch.tokens.ids, batch.targets["seq2seq"])).all()
