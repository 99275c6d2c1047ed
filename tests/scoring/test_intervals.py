import numpy as np
import pytest
from scipy import stats

from jbert.scoring.intervals import means_of, paired_difference, with_intervals
from jbert.scoring.tags import resampled_tag_scores, tag_scores


def test_an_interval_is_scipys_percentile_bootstrap():
    values = np.random.default_rng(1).exponential(size=200)
    found = with_intervals(means_of({"mean": values}), len(values), 4000)["intervals"]["mean"]
    expected = stats.bootstrap((values,), np.mean, method="percentile", rng=0).confidence_interval
    assert found == pytest.approx(expected, abs=0.01)
    assert with_intervals(means_of({"mean": [1]}), 1, 1000) == with_intervals(means_of({"mean": values}), 200, 0) == {}


def test_resampled_tags_score_as_those_sentences_do():
    truth, found = np.random.default_rng(0).choice(["O", "B-X", "I-X", "B-Y"], (2, 9, 7)).tolist()
    rows = [0, 0, 3, 8, 3]
    expected = tag_scores([truth[row] for row in rows], [found[row] for row in rows])
    assert resampled_tag_scores(truth, found)(np.array(rows)) == expected != tag_scores(truth, found)


def test_the_paired_test_is_scipys():
    first, second = [0.61, 0.64, 0.60, 0.66, 0.62], [0.63, 0.65, 0.64, 0.65, 0.66]
    found, expected = paired_difference(first, second), stats.ttest_rel(second, first)
    assert (found.mean, found.p_value) == pytest.approx((0.02, expected.pvalue))
    assert found.interval == pytest.approx(expected.confidence_interval())


def test_equal_differences_are_no_proof():
    assert paired_difference([0.5, 0.6], [0.5, 0.6]) == (0, (0, 0), 1)
    assert paired_difference([0.5, 0.6, 0.7], [0.6, 0.7, 0.8]).p_value == stats.binomtest(3, 3).pvalue
