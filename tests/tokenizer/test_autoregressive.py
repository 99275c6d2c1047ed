"""The tokenizer classes of GPT, GPT-2, CTRL, Reformer and XLNet give `AutoTokenizer`'s ids, and so do their exports."""

import json

import pytest
import tokenizers
import transformers

from jbert.tokenizer import load_tokenizer
from jbert.tokenizer.loading import load_saved_tokenizer
from tests.support.helpers import prose

TEXT = [sentence for document in prose(40) for sentence in document] + ["Café naïve ``quoted'' 1,000"] * 3
PROBES = [
    "The cat  sees the mountains.",
    "Café ``ZEBRA'' 東京\nthe <unk> engine\n\nthe 1,000",
    "",
    " a <mask> <eod> </s>",
]


def trained(model, trainer, pre_tokenizer):
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizer
    backend.train_from_iterator(TEXT, trainer)
    return backend


def bpe(pre_tokenizer, special, **options):
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=330, special_tokens=special, show_progress=False, **options)
    return trained(tokenizers.models.BPE(), trainer, pre_tokenizer)


def write_vocabulary(folder, kind):
    splitters = tokenizers.pre_tokenizers
    if kind == "gpt2":
        bpe(splitters.ByteLevel(), ["<|endoftext|>"], initial_alphabet=splitters.ByteLevel.alphabet()).model.save(
            str(folder)
        )
    elif kind in ("openai-gpt", "ctrl"):
        bpe(splitters.WhitespaceSplit(), ["<unk>"], end_of_word_suffix="</w>").model.save(str(folder))
    elif kind == "reformer":
        bpe(splitters.Metaspace(), ["<unk>", "<s>", "</s>"]).save(str(folder / "tokenizer.json"))
    else:
        special = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>"]
        trainer = tokenizers.trainers.UnigramTrainer(special_tokens=special, unk_token="<unk>", show_progress=False)
        trained(tokenizers.models.Unigram(), trainer, splitters.Metaspace()).save(str(folder / "tokenizer.json"))
    if kind == "ctrl":  # whose vocabulary has only the pieces that text ends up as, and not all of those
        pieces = sorted(json.loads((folder / "vocab.json").read_text()).keys() - {"<unk>"})
        kept = [
            piece.removesuffix("</w>") if piece.endswith("</w>") else f"{piece}@@"
            for n, piece in enumerate(pieces)
            if n % 4
        ]
        (folder / "vocab.json").write_text(json.dumps({piece: n for n, piece in enumerate([*kept, "<unk>"])}))
    transformers.AutoConfig.for_model(kind).save_pretrained(folder)


@pytest.mark.parametrize("kind", ["gpt2", "openai-gpt", "ctrl", "reformer", "xlnet"])
def test_ids_are_auto_tokenizers_before_and_after_saving(tmp_path, kind):
    write_vocabulary(tmp_path, kind)
    tokenizer, reference = load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.save(tmp_path / "saved", 64)
    (tmp_path / "saved" / "config.json").write_bytes((tmp_path / "config.json").read_bytes())
    copies = [
        tokenizer,
        load_tokenizer(tmp_path / "saved"),
        load_saved_tokenizer(tmp_path / "saved").with_template(tokenizer.template),
    ]
    copies.append(transformers.AutoTokenizer.from_pretrained(tmp_path / "saved"))
    for copy in copies:
        assert [copy.encode(text) for text in PROBES] == [reference.encode(text) for text in PROBES]
        assert copy.encode(*PROBES[:2]) == reference.encode(*PROBES[:2])
    assert tokenizer.size == len(reference)
    assert len({copy.fingerprint for copy in copies[:3]}) == 1
    assert tokenizer.encode_corpus(PROBES[:1])[0].tolist() == reference.encode(PROBES[0], add_special_tokens=False)
