import itertools
import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jbert.tokenizer import merges
from jbert.tokenizer.merges import Merger, learn_pieces

ALPHABET = [prefix + letter for letter in "abcqz" for prefix in ("", "##")]


def log_likelihood(corpus):
    counts = Counter(piece for word in corpus for piece in word)
    return sum(count * math.log(count / counts.total()) for count in counts.values())


def merged(corpus, pair):
    text = "\n".join("".join(f"<{piece}>" for piece in word) for word in corpus)
    text = text.replace(f"<{pair[0]}><{pair[1]}>", f"<{pair[0]}{pair[1][2:]}>")
    return [line[1:-1].split("><") for line in text.split("\n")]


@given(st.dictionaries(st.text("abc", min_size=1, max_size=7), st.integers(1, 9), min_size=1, max_size=12))
def test_each_merge_is_the_one_that_raises_the_likelihood_most(monkeypatch, words):
    monkeypatch.setattr(merges, "_CONTENDERS", 2)
    corpus = [[word[0], *(f"##{letter}" for letter in word[1:])] for word in Counter(words).elements()]
    merger = Merger(words, ALPHABET)
    while True:
        pairs = {pair for word in corpus for pair in itertools.pairwise(word)}
        best = max([log_likelihood(corpus), *(log_likelihood(merged(corpus, pair)) for pair in pairs)])
        pair = merger.merge_best()
        corpus = merged(corpus, pair) if pair else corpus
        assert log_likelihood(corpus) == pytest.approx(best, abs=2e-4)
        if not pair:
            break


def test_a_rare_pair_does_not_win_by_its_ratio():
    assert Merger({"qz": 1, "ab": 50, "ac": 10, "cb": 10}, ALPHABET).merge_best() == ("a", "##b")


def test_a_piece_that_was_used_up_gives_its_place_back():
    assert learn_pieces({"abc": 100, "qz": 10}, ALPHABET, len(ALPHABET) + 2)[len(ALPHABET) :] == ["abc", "qz"]
