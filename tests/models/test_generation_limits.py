"""Settings of generation that are far too large."""

import numpy as np
import pytest

from jbert.errors import UserError
from jbert.models.generation import MOST_BEAMS, Decoding, Prompts


def test_beams_have_a_stated_limit():
    with pytest.raises(UserError, match=f"limit of {MOST_BEAMS}"):
        Decoding(10, beams=MOST_BEAMS + 1)
    assert Decoding(10, beams=MOST_BEAMS)


def test_an_ngram_longer_than_any_text_bans_nothing():
    prompts = Prompts(np.zeros((1, 4), int), *np.array([[4], [1], [0], [0]]))
    scores = Decoding(3, no_repeat_ngram=10**9).constrained(np.zeros((1, 1, 3)), prompts.ids[None], 0, prompts)
    assert np.isfinite(scores).all()
