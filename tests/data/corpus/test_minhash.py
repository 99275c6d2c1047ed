import numpy as np
import pytest

from jbert.data.cleaning import duplicates
from jbert.data.corpus.held_out import signatures


@pytest.mark.parametrize("length", [12, 60, 3000])
def test_the_share_that_agrees_estimates_the_jaccard_similarity(length):
    ones = np.random.default_rng(0).integers(2**30, size=(300, length))
    others = np.where(np.arange(length) < length // 4, ones + 1, ones)
    sets = [{tuple(tokens[0, n : n + 3]) for n in range(length - 2)} for tokens in (ones, others)]
    found = [signatures(tokens.ravel(), np.full(300, length), 3, 112) for tokens in (ones, others)]
    shares, exact = (found[0] == found[1]).mean(axis=1), len(sets[0] & sets[1]) / len(sets[0] | sets[1])
    assert shares.mean() == pytest.approx(exact, abs=0.01)
    assert shares.std() < 1.15 * np.sqrt(exact * (1 - exact) / 112)  # as that of 112 independent hash functions


def test_a_signature_does_not_depend_on_the_documents_beside_it():
    lengths = np.array([1, 2, 500, 3, 1, 9])
    values = np.random.default_rng(0).integers(100, size=lengths.sum())
    alone = [
        signatures(document, np.array([len(document)]), 3, 32)[0]
        for document in np.split(values, np.cumsum(lengths)[:-1])
    ]
    np.testing.assert_array_equal(signatures(values, lengths, 3, 32), alone)
    assert len(np.unique(alone, axis=0)) == len(lengths)


@pytest.mark.parametrize("in_a_task", [10**6, 200])
def test_a_document_goes_if_an_earlier_one_in_any_shard_has_one_of_its_bands(tmp_path, monkeypatch, in_a_task):
    monkeypatch.setattr(duplicates, "BANDS_IN_A_TASK", in_a_task)
    draw, sizes = np.random.default_rng(0), [40, 0, 30, 30]
    bands = draw.integers(2**64, size=3000, dtype=np.uint64)[
        draw.permuted(np.tile(np.arange(200), (100, 1)), axis=1)[:, :14] * 14 + np.arange(14)
    ]
    names = [(shard, number) for shard, size in enumerate(sizes) for number in range(size)]
    files = [tmp_path / f"{shard}.bands" for shard in range(len(sizes))]
    for shard, shard_bands in enumerate(np.split(bands, np.cumsum(sizes)[:-1])):
        duplicates.write_bands(files[shard], shard, shard_bands)
    found = [tmp_path / str(buckets.start) for buckets in duplicates.bucket_ranges(len(bands))]
    for path, buckets in zip(found, duplicates.bucket_ranges(len(bands)), strict=True):
        duplicates.write_duplicates(path, files, buckets)
    earliest = (bands[:, None] == bands).any(axis=-1).argmax(axis=1)
    expected = {names[copy]: names[first] for copy, first in enumerate(earliest) if first < copy}
    each = [duplicates.duplicates_in(shard, len(sizes), found) for shard in range(len(sizes))]
    assert {(shard, place): first for shard, copies in enumerate(each) for place, first in copies.items()} == expected
    assert 20 < len(expected) < 95
