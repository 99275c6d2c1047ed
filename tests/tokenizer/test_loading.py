import json

import pytest
import transformers

from jbert.config.sections import PUBLISHED_VOCABULARY
from jbert.errors import UserError
from jbert.tokenizer import load_tokenizer
from jbert.tokenizer.vocabulary import SpecialTokens
from tests.support.helpers import SPECIALS, refusal, tokenizer_of

TEXTS = ["Ärger  IM Büro", "किताबें", "東京", "🙂", "", "schön schon", "A [MASK] unfolding."]


@pytest.mark.parametrize(
    ("newline", "encoding", "ending"), [("\n", "utf-8", ""), ("\r\n", "utf-8-sig", ""), (" \n", "utf-8", "\n \n")]
)
def test_special_ids_are_looked_up_and_an_odd_entry_shifts_nothing(tmp_path, newline, encoding, ending):
    pieces = ["[UNK]", "[CLS]", "\u2028", "[PAD]", "\x85", "[SEP]", "[MASK]", "word"]
    (tmp_path / "vocab.txt").write_bytes(newline.join([*pieces, ending]).encode(encoding))
    tokenizer = load_tokenizer(tmp_path / "vocab.txt")
    assert (tokenizer.unk_id, tokenizer.pad_id, tokenizer.size) == (0, 3, 8)
    assert tokenizer.encode("Word ? [MASK]") == [1, 7, 0, 6, 5]
    tokenizer.save(tmp_path / "saved")
    assert load_tokenizer(tmp_path / "saved").fingerprint == tokenizer.fingerprint


@pytest.mark.parametrize("settings", [{"do_lower_case": True}, {"do_lower_case": False}, {"strip_accents": False}])
def test_an_imported_vocabulary_keeps_its_own_rules(tmp_path, settings):
    (tmp_path / "vocab.txt").write_text("\n".join([*SPECIALS, "schon", "schön", "arger", "ärger", "東", "im"]))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    original, tokenizer = transformers.BertTokenizer.from_pretrained(tmp_path), load_tokenizer(tmp_path)
    tokenizer.save(tmp_path / "saved")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert list(map(tokenizer.encode, TEXTS)) == original(TEXTS).input_ids == saved(TEXTS).input_ids


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("vocab.txt", "a\nb\n", r"with \[PAD\]"),
        ("tokenizer.json", "{", "not a vocabulary"),
        ("x", "", "has no tokenizer"),
    ],
)
def test_what_is_not_a_bert_vocabulary_is_refused(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=expected):
        load_tokenizer(tmp_path)


@pytest.mark.slow
def test_the_published_vocabulary_gives_transformers_ids():
    tokenizer = load_tokenizer(PUBLISHED_VOCABULARY)
    assert tokenizer.size == 30_522
    assert (
        list(map(tokenizer.encode, TEXTS))
        == transformers.AutoTokenizer.from_pretrained(PUBLISHED_VOCABULARY)(TEXTS).input_ids
    )


def test_special_tokens_are_optional_until_a_task_needs_them(tmp_path, corpus_file):
    tokenizer_of(["[UNK]", "<go>", "<end>", "the", "cat"]).save(tmp_path / "plain")
    settings = tmp_path / "plain" / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"bos_token": "<go>", "eos_token": "<end>"}))
    load_tokenizer(tmp_path / "plain").save(tmp_path / "again")
    tokenizer = load_tokenizer(tmp_path / "again")
    assert tokenizer.special == SpecialTokens(unk=0, bos=1, eos=2)
    assert tokenizer.encode("the cat sees") == [3, 4, 0]
    flags = [f"--config.data.tokenizer={tmp_path / 'again'}", f"--config.data.train={corpus_file}"]
    message = refusal("train", "--config=tiny", *flags, f"--workdir={tmp_path / 'run'}")
    assert "is not a vocabulary with [PAD], [CLS], [SEP], [MASK]" in message
