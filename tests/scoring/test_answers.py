import random

import pytest
from sklearn.metrics import f1_score

from jbert.scoring.squad import answer_scores


@pytest.mark.parametrize(
    ("truth", "predicted", "exact_match", "f1"),
    [
        (["The Denver Broncos"], "denver  broncos!", 1, 1),
        (["Denver", "Denver Broncos team"], "Broncos team", 0, 0.8),
        (["go go go"], "go", 0, 0.5),
        (["U.S.-made"], "usmade", 1, 1),
        (["theatre"], "atre", 0, 0),
        (["«Zoë»"], "Zoë", 0, 0),  # the official script removes only ASCII punctuation
        ([], "", 1, 1),
        ([], "Denver", 0, 0),
        (["Denver"], "", 0, 0),
        ([".", "Denver"], "", 0, 0),
    ],
)
def test_the_official_rules(truth, predicted, exact_match, f1):
    assert answer_scores([truth], [predicted]) == pytest.approx({"exact_match": exact_match, "f1": f1})


@pytest.mark.parametrize("seed", range(10))
def test_f1_is_the_mean_best_overlap_of_words(seed):
    draw, words = random.Random(seed), "red fox ran far north".split()
    questions = [[draw.sample(words, draw.randint(1, 4)) for _ in range(3)] for _ in range(4)]

    def overlap(*sides):
        return f1_score(*([word in side for word in words] for side in sides))

    truth = [[f"The {' '.join(answer).upper()}." for answer in answers] for _, *answers in questions]
    expected = {
        "exact_match": sum(guess in answers for guess, *answers in questions) / 4,
        "f1": sum(max(overlap(guess, answer) for answer in answers) for guess, *answers in questions) / 4,
    }
    assert answer_scores(truth, [" ".join(guess) for guess, *_ in questions]) == pytest.approx(expected)
