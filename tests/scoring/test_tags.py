import random

import pytest
from seqeval.metrics import sequence_labeling as seqeval

from jbert.scoring.classes import ClassRow
from jbert.scoring.tags import entities, tag_rows, tag_scores, to_iob2, uses_entities


@pytest.mark.parametrize("roles", ["BI", "BIES"])
@pytest.mark.parametrize("seed", range(15))
def test_any_run_of_tags_scores_as_in_seqeval(roles, seed):
    draw = random.Random(seed)
    names = ["O", "O", *(f"{role}-{kind}" for role in roles for kind in ("PER", "creative-work"))]
    truth = [draw.choices(names, k=draw.randint(1, 12)) for _ in range(10)]
    predicted = [[draw.choice(names) if draw.random() < 0.3 else tag for tag in tags] for tags in truth]
    for tags in truth:
        assert entities(tags) == [(kind, start, last + 1) for kind, start, last in seqeval.get_entities(tags)]
        assert entities(to_iob2(tags)) == entities(tags)
        assert entities([tag.replace("E-", "L-").replace("S-", "U-") for tag in tags]) == entities(tags)
    overall = seqeval.precision_recall_fscore_support(truth, predicted, average="micro", zero_division=0)
    expected = dict(zip(("precision", "recall", "f1"), overall[:3], strict=True))
    expected["accuracy"] = seqeval.accuracy_score(truth, predicted)
    assert tag_scores(truth, predicted) == pytest.approx(expected)
    by_type = zip(*seqeval.precision_recall_fscore_support(truth, predicted, zero_division=0), strict=True)
    assert [row[1:] for row in tag_rows(truth, predicted)] == [pytest.approx(row) for row in by_type]


def test_every_scheme_becomes_iob2():
    for tags in ("I-A I-A B-A O I-B", "B-A E-A S-A O S-B", "B-A L-A U-A O U-B"):
        assert to_iob2(tags.split()) == ("B-A", "I-A", "B-A", "O", "B-B")
    assert to_iob2(["I", "I", "O"]) == ("B", "I", "O")


def test_parts_of_speech_are_scored_by_word():
    assert uses_entities(["O", "I-PER"])
    assert uses_entities("BIO")
    assert not any(map(uses_entities, (["O"], ["NN", "-LRB-", "IN"], ["N", "S", "L"])))
    truth, predicted = [["NOUN", "VERB"], ["NOUN", "X"]], [["NOUN", "NOUN"], ["NOUN", "X"]]
    assert tag_scores(truth, predicted) == {"accuracy": 0.75}
    assert tag_rows(truth, predicted)[:2] == [ClassRow("NOUN", 2 / 3, 1, 0.8, 2), ClassRow("VERB", 0, 0, 0, 1)]


def test_predicting_no_entity_scores_zero():
    assert tag_scores([["B-A", "O"]], [["O", "O"]]) == {"accuracy": 0.5, "precision": 0, "recall": 0, "f1": 0}
    with pytest.raises(ValueError, match="shorter"):
        tag_scores([["O", "O"]], [["O"]])
