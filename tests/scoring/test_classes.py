import numpy as np
import pytest
import scipy.stats
from sklearn import metrics

from jbert.scoring.classes import class_rows, class_scores, confusion, multi_label_scores, number_scores

pytestmark = pytest.mark.filterwarnings("ignore:A single label was found")
NAMES = ["a", "b", "c", "d"]


def assert_rows_match(truth, predicted):
    expected = metrics.precision_recall_fscore_support(truth, predicted, labels=range(4), zero_division=0)
    rows = class_rows(truth, predicted, NAMES)
    assert [row.name for row in rows] == NAMES
    np.testing.assert_allclose([row[1:] for row in rows], np.transpose(expected))


@pytest.mark.parametrize("seed", range(20))
def test_classes_score_as_in_scikit_learn(seed):
    draw = np.random.default_rng(seed)
    size = draw.integers(1, 40)
    truth, predicted = (draw.integers(draw.integers(1, 5), size=size) for _ in range(2))
    scores = class_scores(truth, predicted, NAMES)
    assert scores == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(truth, predicted),
            "f1": metrics.f1_score(truth, predicted, average="macro"),
            "matthews": metrics.matthews_corrcoef(truth, predicted),
        }
    )
    assert {type(score) for score in scores.values()} == {float}
    positive = seed % 2
    expected = metrics.f1_score(truth == positive, predicted == positive, zero_division=0)
    assert class_scores(truth, predicted, NAMES, positive)["f1"] == pytest.approx(expected)
    assert (confusion(truth, predicted, 4) == metrics.confusion_matrix(truth, predicted, labels=range(4))).all()
    assert_rows_match(truth, predicted)


@pytest.mark.parametrize("seed", range(10))
def test_several_labels_score_as_in_scikit_learn(seed):
    truth, predicted = np.random.default_rng(seed).random((2, 12, 4)) < seed / 10
    f1 = metrics.f1_score(truth, predicted, average="micro", zero_division=0)
    expected = {"accuracy": metrics.accuracy_score(truth, predicted), "f1": f1}
    assert multi_label_scores(truth, predicted) == pytest.approx(expected)
    assert_rows_match(truth, predicted)


@pytest.mark.parametrize("seed", range(10))
def test_numbers_with_ties_score_as_in_scipy(seed):
    truth, predicted = np.random.default_rng(seed).normal(size=(2, 30)).round(seed % 3)
    pearson, spearman = scipy.stats.pearsonr(truth, predicted)[0], scipy.stats.spearmanr(truth, predicted)[0]
    assert number_scores(truth, predicted) == pytest.approx({"pearson": pearson, "spearman": spearman})


def test_undefined_scores_are_zero():
    assert class_scores(np.arange(400_000) % 2, np.zeros(400_000, int), "ab")["matthews"] == 0
    assert class_scores([], [], NAMES) == {"accuracy": 0, "f1": 0, "matthews": 0}
    assert multi_label_scores(np.zeros((0, 3)), np.zeros((0, 3))) == {"accuracy": 0, "f1": 0}
    for truth, predicted in [([1, 2, 3], [0.1] * 3), ([1, 2], [0, np.nan]), ([1], [2]), ([], [])]:
        assert number_scores(truth, predicted) == {"pearson": 0, "spearman": 0}


def test_unequal_shapes_are_not_broadcast():
    with pytest.raises(ValueError, match="shape"):
        class_scores([0, 1], [0], NAMES)
