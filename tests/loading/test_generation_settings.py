"""What a published model says about generating is applied or named, and T5's sentinels are kept."""

import json
from types import SimpleNamespace

from jbert.inference.generate import Request, decoding_for
from jbert.loading.huggingface import FILE, read_generation
from jbert.tokenizer.markers import SENTINELS
from tests.support.helpers import numbered_tokenizer


def test_any_setting_that_is_not_followed_is_named(tmp_path, caplog):
    idle = {"use_cache": True, "transformers_version": "5.0", "pad_token_id": 3, "token_healing": False, "typical_p": 1}
    (tmp_path / FILE).write_text(json.dumps({"a_new_penalty": 2, "repetition_penalty": 1.5, **idle}))
    generation = read_generation({}, lambda name: tmp_path / name)
    weights = SimpleNamespace(name="it", generation=generation, tokenizer=numbered_tokenizer(20))
    assert decoding_for(Request(), weights).repetition_penalty == 1.5
    assert "have a_new_penalty, which jbert does not follow" in caplog.text


def test_a_text_keeps_its_sentinels_and_no_other_special_token():
    tokenizer = numbered_tokenizer(20)
    tokenizer.backend.add_special_tokens(SENTINELS[:2])
    first, second = map(tokenizer.backend.token_to_id, SENTINELS[:2])
    assert tokenizer.text_of([first, 9, second, tokenizer.sep_id]) == f"<extra_id_0> {tokenizer.pieces[9]} <extra_id_1>"
