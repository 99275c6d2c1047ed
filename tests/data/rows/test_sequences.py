import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jbert.data.rows.example_rows import ExampleRows
from jbert.data.rows.sequences import join, pack_rows, windows
from jbert.tokenizer.vocabulary import cut_to_fit
from tests.support.helpers import examples_in, numbered_tokenizer

TOKENIZER = numbered_tokenizer(1000)


@given(st.integers(0, 300), st.integers(1, 40), st.integers(1, 60))
def test_windows_own_each_token_once(count, room, step):
    cover = windows(count, room, step)
    assert [token for window in cover for token in window.core] == list(range(count))
    assert all(start <= core.start and core.stop <= stop <= start + room for start, stop, core in cover)


@given(st.integers(0, 40), st.integers(0, 40), st.integers(5, 50), st.integers(1, 2))
def test_a_pair_is_cut_as_taking_one_at_a_time_from_the_longer_would(first, second, length, separators):
    expected = [list(range(first)), list(range(second))]
    cut = cut_to_fit(*expected, length - 2 - separators)
    cut = [list(side) for side in cut]
    while sum(map(len, expected)) > length - 2 - separators:
        expected[len(expected[0]) <= len(expected[1])].pop()
    assert cut == expected


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 4)), max_size=60))
def test_every_unit_is_dealt_once_within_the_limits(sizes):
    rows = pack_rows(sizes, 20, 4)
    assert sorted(unit for row in rows for unit in row) == list(range(len(sizes)))
    assert all((np.sum([sizes[unit] for unit in row], axis=0) <= [20, 4]).all() for row in rows)


def test_an_epoch_has_each_example_once_in_full_rows_whatever_the_devices():
    lengths = np.random.default_rng(0).gamma(4, 6, 900).astype(int) + 1
    units = [[join(TOKENIZER, [5 + n] * size)._replace(targets=np.ones((1, 1)))] for n, size in enumerate(lengths)]

    def steps(devices):
        rows = ExampleRows(units, "head", batch_size=32, steps=58, seed=0)
        shape = rows.lay_out(devices, 8, attention_cost=0.001)
        return [rows(step * shape.rows + np.arange(shape.rows)) for step in range(58)]

    def members(batch):
        return sorted(int(batch.tokens.ids[row, span][1]) - 5 for row, _, span in examples_in(batch))

    batches = steps(1)
    memberships = list(map(members, batches))
    assert sorted(np.concatenate(memberships[:29])) == sorted(np.concatenate(memberships[29:])) == list(range(900))
    assert {len(step) for step in memberships} == {31, 32}
    assert not set(map(tuple, memberships[:29])) & set(map(tuple, memberships[29:]))
    assert np.mean([batch.tokens.segment_ids > 0 for batch in batches]) > 0.85
    assert list(map(members, steps(8))) == memberships
