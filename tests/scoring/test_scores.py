"""Intervals, paired tests and correlations, against SciPy."""

import numpy as np
import pytest
import sacrebleu
from scipy import stats

from jbert import UserError, metrics
from tests.support.generated import translations

DRAW = np.random.default_rng(0)
VALUES, NOISE = DRAW.exponential(size=200), DRAW.normal(size=200)


def scores_of(values):
    return metrics.Scores({}, ["score"], np.reshape(values, (-1, 1)))


def test_the_interval_of_a_mean_is_scipys():
    expected = stats.bootstrap([VALUES], np.mean, method="percentile", random_state=1).confidence_interval
    assert scores_of(VALUES).intervals(4000)["score"] == pytest.approx(expected, abs=0.008)
    assert scores_of(VALUES).intervals() == scores_of(VALUES).intervals() != scores_of(VALUES).intervals(seed=1)


def test_the_interval_of_bleu_is_that_of_the_corpus_score():
    candidates, groups = translations(150)
    references = [group[0] for group in groups]
    expected = sacrebleu.BLEU(force=True).corpus_score(candidates, [references], n_bootstrap=2000)
    low, high = metrics.bleu(candidates, references).intervals(2000)["bleu"]
    assert [(low + high) / 2, (high - low) / 2] == pytest.approx([expected._mean / 100, expected._ci / 100], abs=0.003)


@pytest.mark.parametrize("shift", [0.1, 0.5, 1])
def test_the_paired_test_approaches_the_exact_one(shift):
    ours, theirs = VALUES[:10], VALUES[:10] + NOISE[:10] + shift
    exact = stats.permutation_test([ours - theirs], np.mean, permutation_type="samples", n_resamples=np.inf).pvalue
    assert scores_of(ours).p_values(scores_of(theirs), 4000)["score"] == pytest.approx(exact, abs=0.025)


def test_equal_systems_have_p_1_and_no_p_is_0():
    candidates, references = translations(30)
    ours, perfect = metrics.chrf(candidates, references), metrics.chrf([group[0] for group in references], references)
    assert ours.p_values(ours, 99) == {"chrf": 1}
    assert ours.p_values(perfect, 99) == {"chrf": 0.01}
    with pytest.raises(UserError, match="same segments with the same settings"):
        ours.p_values(metrics.chrf(candidates, references, lowercase=True))


def test_correlations_leave_out_what_is_not_rated():
    human = np.round(VALUES + NOISE)
    found = scores_of(VALUES).correlations([None, np.nan, *human[2:]])["score"]
    kinds = {"pearson": stats.pearsonr, "spearman": stats.spearmanr, "kendall": stats.kendalltau}
    assert found == pytest.approx({name: kind(VALUES[2:], human[2:]).statistic for name, kind in kinds.items()})
    assert scores_of([1, 1, 1]).correlations([1, 2, 3])["score"] == dict.fromkeys(kinds, 0)


@pytest.mark.parametrize(
    ("ratings", "message"), [([1, 2], "3 segments and 2 ratings"), ([1, 1, None], "do not vary"), ("abc", "numbers")]
)
def test_useless_ratings_are_refused(ratings, message):
    with pytest.raises(UserError, match=message):
        scores_of([1, 2, 3]).correlations(ratings)
