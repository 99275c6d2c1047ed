"""The tokenizers of T5 and Marian give `AutoTokenizer`'s ids, and so do their exports."""

import io
import json

import pytest
import sentencepiece
import transformers

from jbert.tokenizer import load_tokenizer
from jbert.tokenizer.loading import load_saved_tokenizer
from tests.support.helpers import prose

TEXT = [sentence for document in prose(40) for sentence in document]
PROBES = [
    "The cat  sees ｔhe 1,000 東京 dogs.",
    "",
    ">>de<< The ЁЖ river</s> <extra_id_3>engine<extra_id_99>",
    "THE CAT.",
]


def sentencepiece_model(texts, **ids):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=60, hard_vocab_limit=False, minloglevel=2, **ids
    )
    return model.getvalue()


def write_vocabulary(folder, kind):
    if kind == "t5":
        (folder / "spiece.model").write_bytes(sentencepiece_model(TEXT, pad_id=0, eos_id=1, unk_id=2, bos_id=-1))
    else:
        pieces = ["</s>", "<unk>", ">>de<<", ">>fr<<", "ЁЖ"]
        for name, texts in {"source.spm": TEXT, "target.spm": [text.upper() for text in TEXT]}.items():
            (folder / name).write_bytes(model := sentencepiece_model(texts))
            splitter = sentencepiece.SentencePieceProcessor(model_proto=model)
            pieces += map(splitter.id_to_piece, range(3, splitter.get_piece_size()))
        ids = {piece: index for index, piece in enumerate(dict.fromkeys([*pieces, "<pad>"]))}
        (folder / "vocab.json").write_text(json.dumps(ids))
    transformers.AutoConfig.for_model(kind).save_pretrained(folder)


@pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
@pytest.mark.parametrize("kind", ["t5", "marian"])
def test_both_sides_have_auto_tokenizers_ids_before_and_after_saving(tmp_path, kind):
    write_vocabulary(tmp_path, kind)
    tokenizer, reference = load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = reference(PROBES, text_target=PROBES)
    assert (expected.input_ids != expected.labels) == (kind == "marian")
    tokenizer.save(saved := tmp_path / "saved", 64, with_types=False)
    transformers.AutoConfig.for_model(kind).save_pretrained(saved)
    assert transformers.AutoTokenizer.from_pretrained(saved)(PROBES, text_target=PROBES) == expected
    for loaded in (tokenizer, load_tokenizer(saved), load_saved_tokenizer(saved).with_template("ended")):
        assert list(map(loaded.encode, PROBES)) == expected.input_ids
        assert list(map(loaded.for_targets.encode, PROBES)) == expected.labels
        assert (loaded.size, loaded.fingerprint) == (len(reference), tokenizer.fingerprint)
    assert tokenizer.text_of(tokenizer.encode(TEXT[0])) == TEXT[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"])
def test_a_published_tokenizer(name):
    expected = transformers.AutoTokenizer.from_pretrained(name)(PROBES).input_ids
    assert list(map(load_tokenizer(name).encode, PROBES)) == expected
