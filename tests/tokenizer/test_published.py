"""The tokenizers of BERT's successors, in every form that they are published in, against Transformers."""

import io
import json

import huggingface_hub
import pytest
import sentencepiece
import tokenizers
import transformers

from jbert.config import VocabConfig
from jbert.errors import UserError
from jbert.tokenizer import load_tokenizer
from jbert.tokenizer.learning import learn_tokenizer
from tests.support.helpers import prose

PASSAGES = [" ".join(story) for story in prose(30)] + ["Café <b> a/s [1], 2,"] * 3
TEXTS = ["The  Cat sees", " ``Café'' ﬁ 1990, x\n", "किताबें 東京 🙂", "", "the <mask> [MASK] .", "<mask>", "[MASK]s"]


def check(source, saved):
    """Transformers agrees on the source and on a saved copy, and a corpus cannot spell a special token."""
    tokenizer = load_tokenizer(source)
    tokenizer.save(saved, with_types=False)
    for reference in map(transformers.AutoTokenizer.from_pretrained, (source, saved)):
        assert reference(TEXTS).input_ids == list(map(tokenizer.encode, TEXTS))
        assert reference(TEXTS, TEXTS[::-1]).input_ids == list(map(tokenizer.encode, TEXTS, TEXTS[::-1]))
        for role in tokenizer.special_tokens:
            assert getattr(tokenizer, f"{role}_id") == getattr(reference, f"{role}_token_id")
    assert load_tokenizer(saved).fingerprint == tokenizer.fingerprint
    ids, _ = tokenizer.encode_corpus([" ".join(tokenizer.special_tokens.values())])
    assert (tokenizer.is_ordinary[ids] | (ids == tokenizer.unk_id)).all()
    return tokenizer


def write_files(folder, model_type):
    """Only the pieces, and the model's config."""
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if model_type in ("roberta", "longformer"):
        learn_tokenizer(PASSAGES, VocabConfig(300, "bpe", cased=True)).backend.model.save(str(folder))
        return
    model, is_albert = io.BytesIO(), model_type == "albert"
    albert = {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1, "control_symbols": ["[CLS]", "[SEP]", "[MASK]"]}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PASSAGES),
        model_writer=model,
        vocab_size=80,
        hard_vocab_limit=False,
        minloglevel=2,
        **(albert if is_albert else {}),
    )
    (folder / ("spiece.model" if is_albert else "sentencepiece.bpe.model")).write_bytes(model.getvalue())


@pytest.mark.parametrize("model_type", ["roberta", "longformer", "albert", "xlm-roberta"])
def test_a_folder_without_a_tokenizer_json(tmp_path, model_type):
    write_files(tmp_path, model_type)
    assert check(tmp_path, tmp_path / "saved").pair_separators == (1 if model_type == "albert" else 2)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("roberta", {"add_prefix_space": True}),
        ("roberta", {"added_tokens_decoder": {"4": {"content": "<mask>", "lstrip": True, "special": True}}}),
        ("albert", {"do_lower_case": False, "keep_accents": True}),
        ("xlm-roberta", {}),
    ],
)
def test_the_class_and_its_settings_overrule_tokenizer_json(tmp_path, model_type, settings):
    write_files(tmp_path, model_type)
    backend = load_tokenizer(tmp_path).backend
    backend.normalizer, backend.pre_tokenizer = tokenizers.normalizers.Lowercase(), None
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    check(tmp_path, tmp_path / "saved")


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
def test_special_tokens_may_have_any_names(tmp_path, file):
    names = {f"{role}_token": f"[{role}!]" for role in ("mask", "sep", "cls", "unk", "pad")}
    (tmp_path / "vocab.txt").write_text("\n".join([*names.values(), "the", "cat"]))
    (tmp_path / "config.json").write_text('{"model_type": "electra"}')
    (tmp_path / file).write_text(json.dumps(names))
    assert check(tmp_path, tmp_path / "saved").encode("the [mask!] dog") == [2, 5, 0, 3, 1]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"vocab.json": "{}"}, "no merges.txt"),
        ({"vocab.json": "{}", "merges.txt": "a b"}, "not a vocabulary"),
        ({"vocab.json": "{}", "merges.txt": ""}, "merges.txt beside it is empty"),
        ({"vocab.json": "{}", "merges.txt": "a b \n \na b c"}, "line 3 of the merges.txt"),
        ({"spiece.model": "text"}, "not a vocabulary"),
        (
            {"spiece.model": "", "tokenizer_config.json": '{"tokenizer_class": "PegasusTokenizer"}'},
            "to a PegasusTokenizer",
        ),
        ({"tokenizer.json": tokenizers.Tokenizer(tokenizers.models.BPE()).to_str()}, "or byte-level BPE"),
    ],
)
def test_what_cannot_be_read_faithfully_is_refused(tmp_path, files, expected):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=expected):
        load_tokenizer(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "albert/albert-base-v2", "answerdotai/ModernBERT-base"],
)
def test_a_published_tokenizer_gives_transformers_ids(tmp_path, name):
    check(name, tmp_path)


@pytest.mark.slow
def test_alberts_sentencepiece_model_is_its_tokenizer_json(tmp_path):
    name = "albert/albert-base-v2"
    (tmp_path / "spiece.model").symlink_to(huggingface_hub.hf_hub_download(name, "spiece.model"))
    assert load_tokenizer(tmp_path).fingerprint == load_tokenizer(name).fingerprint
