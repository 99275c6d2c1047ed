"""Each class, with each form of its files and each setting, gives `AutoTokenizer`'s ids, or is refused by name."""

import io
import json
import shutil

import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers

import jbert as api
from jbert.config import VocabConfig
from jbert.data.rows.sequences import Shape, join, to_batch
from jbert.errors import UserError
from jbert.tokenizer import load_tokenizer
from jbert.tokenizer.learning import learn_tokenizer
from tests.support.helpers import prose, refusal, write_files
from tests.support.published import PIECES, publish

PASSAGES = [" ".join(story) for story in prose(30)] + ["Café schön 東京 <e1> [unused1] 2,"] * 3
TEXTS = [
    "The Cat sees schön 東京",
    "[unused1] the <e1>dog<E1> <mask> [MASK]",
    " warfarin, Warfarins\x00 ",
    "a" * 120,
    "",
]
FLAGS = {"lstrip": True, "rstrip": False, "normalized": False, "single_word": False}

# Files that are written beside the vocabulary.
SETTINGS = {
    "none": {},
    "cased": {"tokenizer_config.json": {"do_lower_case": False}},
    "accents kept": {"tokenizer_config.json": {"do_lower_case": True, "strip_accents": False, "keep_accents": True}},
    "accents stripped": {"tokenizer_config.json": {"do_lower_case": False, "strip_accents": True}},
    "Chinese unsplit": {"tokenizer_config.json": {"tokenize_chinese_chars": False}},
    "slow tokenizers' keys": {"tokenizer_config.json": {"do_basic_tokenize": False, "never_split": ["<e1>"]}},
    "a space first": {"tokenizer_config.json": {"add_prefix_space": True}},
    "no space first": {"tokenizer_config.json": {"add_prefix_space": False}},
    "no types": {"tokenizer_config.json": {"model_input_names": ["input_ids", "attention_mask"]}},
    "types": {"tokenizer_config.json": {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}},
    "markers": {"tokenizer_config.json": {"additional_special_tokens": ["[unused1]", "<e1>"]}},
    "extra markers": {"tokenizer_config.json": {"extra_special_tokens": ["<e1>"]}},
    "named markers": {"tokenizer_config.json": {"extra_special_tokens": {"entity_token": "<e1>"}}},
    "a marker's own key": {"tokenizer_config.json": {"entity_token": "<e1>"}},
    "markers in the map": {"special_tokens_map.json": {"additional_special_tokens": ["[unused1]", "<e1>"]}},
    "added words": {"added_tokens.json": {"warfarin": "{size}"}},
    "a listed word": {"tokenizer_config.json": {"added_tokens_decoder": {"{size}": {"content": "warfarin"}}}},
    "a listed marker": {
        "tokenizer_config.json": {"added_tokens_decoder": {"{size}": {"content": "<e1>", "special": True, **FLAGS}}}
    },
}
CLASSES = [
    ("bert", None),
    ("electra", "ElectraTokenizer"),
    ("distilbert", None),
    ("distilbert", "DistilBertTokenizerFast"),
    ("roberta", "BertTokenizer"),
    ("roberta", None),
    ("longformer", "LongformerTokenizer"),
    ("xlm-roberta", None),
    ("camembert", None),
    ("albert", None),
    ("mpnet", None),
]


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    """For each class, a folder with only its own vocabulary files."""
    root = tmp_path_factory.mktemp("vocabularies")
    extra = ["[unused1]", "The", "schön", "schon", "東", "京", "##京", "[", "]", "<", ">"]
    write_files(root / "wordpiece", {"vocab.txt": "\n".join([*PIECES, *extra])})
    write_files(root / "mpnet", {"vocab.txt": "\n".join(["<s>", "<pad>", "</s>", "<mask>", *PIECES, *extra])})
    (root / "bpe").mkdir()
    learn_tokenizer(PASSAGES, VocabConfig(300, "bpe", cased=True)).backend.model.save(str(root / "bpe"))
    albert = {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1, "control_symbols": ["[CLS]", "[SEP]", "[MASK]"]}
    for name, options in {"unigram/sentencepiece.bpe.model": {}, "albert/spiece.model": albert}.items():
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PASSAGES),
            model_writer=(model := io.BytesIO()),
            vocab_size=80,
            hard_vocab_limit=False,
            minloglevel=2,
            **options,
        )
        write_files(root, {name: model.getvalue()})

    def copy(folder, model_type, named):
        kinds = {"roberta": "bpe", "longformer": "bpe", "xlm-roberta": "unigram", "camembert": "unigram"}
        kind = (
            "wordpiece"
            if named == "BertTokenizer"
            else (kinds | {"albert": "albert", "mpnet": "mpnet"}).get(model_type, "wordpiece")
        )
        shutil.copytree(root / kind, folder)
        return write_files(folder, {"config.json": json.dumps({"model_type": model_type, "tokenizer_class": named})})

    return copy


def assert_same_inputs(tokenizer, reference):
    for pair in zip(TEXTS, TEXTS[::-1], strict=True):
        sequence = join(tokenizer, *tokenizer.ids_of(pair))
        tokens = to_batch([[sequence]], Shape(1, len(sequence.ids), 1), "").tokens
        expected = reference([pair[0]], [pair[1]])
        assert tokens.ids.tolist() == expected.input_ids
        assert tokens.type_ids.tolist() == expected.get("token_type_ids", np.zeros_like(tokens.ids).tolist())
        assert tokenizer.encode(pair[0]) == reference(pair[0]).input_ids


@pytest.mark.parametrize(("model_type", "named"), CLASSES)
@pytest.mark.parametrize("with_json", [False, True], ids=["own files", "tokenizer.json"])
def test_the_ids_and_type_ids_are_auto_tokenizers(vocabularies, tmp_path, model_type, named, with_json):
    for number, (title, files) in enumerate(SETTINGS.items()):
        folder = vocabularies(tmp_path / str(number), model_type, named)
        plain = transformers.AutoTokenizer.from_pretrained(folder)
        if with_json:  # whose own rules the class overrules
            backend = tokenizers.Tokenizer.from_str(plain.backend_tokenizer.to_str())
            backend.pre_tokenizer, backend.post_processor = tokenizers.pre_tokenizers.Whitespace(), None
            if isinstance(backend.model, tokenizers.models.WordPiece):
                backend.normalizer = tokenizers.normalizers.BertNormalizer(False, False, False, False)
                backend.model.max_input_chars_per_word = 200
            backend.save(str(folder / "tokenizer.json"))
        size = str(len(plain))
        for name, content in files.items():
            text = json.dumps(content).replace(': "{size}"', f": {size}").replace("{size}", size)
            (folder / name).write_text(text)
        print(title)  # pytest shows it if the case fails
        tokenizer = load_tokenizer(folder)
        assert_same_inputs(tokenizer, transformers.AutoTokenizer.from_pretrained(folder))
        tokenizer.save(folder / "saved")
        assert_same_inputs(tokenizer, transformers.AutoTokenizer.from_pretrained(folder / "saved"))
        assert_same_inputs(load_tokenizer(folder / "saved"), transformers.AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
@pytest.mark.parametrize("named", ["BertJapaneseTokenizer", "RoFormerTokenizer", "PhobertTokenizer", "MyTokenizer"])
def test_another_class_is_refused_by_name_and_the_fix_works(tmp_path, file, named):
    write_files(tmp_path, {"vocab.txt": "\n".join(PIECES), file: json.dumps({"tokenizer_class": named})})
    with pytest.raises(UserError, match=f'{named}.*"tokenizer_class" to "BertTokenizer"'):
        load_tokenizer(tmp_path)
    write_files(tmp_path, {"tokenizer_config.json": '{"tokenizer_class": "BertTokenizer"}'})
    assert load_tokenizer(tmp_path).size == len(PIECES)


@pytest.mark.parametrize(
    ("pair", "is_known"),
    [("[CLS] $A [SEP] $B:1 [SEP]:1", True), ("[CLS] $A [SEP] $B:0 [SEP]:0", True), ("[CLS] $A [SEP] $B:1", False)],
)
def test_the_generic_class_keeps_its_files_layout_or_is_refused(tmp_path, pair, is_known):
    publish(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A [SEP]", pair, [("[CLS]", 2), ("[SEP]", 3)]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "token_type_ids"]}
    write_files(tmp_path, {"tokenizer_config.json": json.dumps(settings)})
    if is_known:
        assert_same_inputs(load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path))
    else:
        with pytest.raises(UserError, match=r"PreTrainedTokenizerFast that lays out a pair as `\[CLS\] a \[SEP\] b`"):
            load_tokenizer(tmp_path)


@pytest.mark.parametrize("stem", ["Roberta", "Camembert"])
def test_a_roberta_with_two_sentence_types_scores_a_pair_as_in_transformers(vocabularies, tmp_path, stem):
    folder = vocabularies(tmp_path / "model", stem.lower(), None)
    reference = publish(
        tmp_path / "weights", f"{stem}ForSequenceClassification", type_vocab_size=2, vocab_size=320, pad_token_id=1
    )
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tmp_path / "weights" / name, folder)
    pair = "The cat sees the dog.", "The river."
    with torch.no_grad():
        logits = reference(**transformers.AutoTokenizer.from_pretrained(folder)(*pair, return_tensors="pt")).logits
    api.load(folder).export(tmp_path / "export")
    for source in (folder, tmp_path / "export"):
        probabilities = list(api.load(source).predict(pair)["probabilities"].values())
        assert probabilities == pytest.approx(logits.softmax(-1)[0].tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("files", "model", "fix"),
    [
        (["bert_model.ckpt.index", "bert_config.json", "vocab.txt"], "", "transformers-cli convert"),
        (["bert_model.ckpt.index"], "bert_model.ckpt", "transformers-cli convert"),
        (["tf_model.h5"], "", "from_tf=True"),
    ],
)
def test_a_tensorflow_checkpoint_is_refused_with_the_way_to_convert_it(tmp_path, files, model, fix):
    write_files(tmp_path, dict.fromkeys(files, "") | {"config.json": '{"model_type": "bert"}'})
    message = refusal("export", f"--model={tmp_path / model}", f"--output={tmp_path / 'out'}")
    assert "TensorFlow checkpoint" in message
    assert fix in message


@pytest.mark.parametrize("kind", ["wordpiece", "sentencepiece", "bpe"])
def test_the_start_of_a_long_text_has_the_ids_of_the_whole(kind):
    tokenizer, words = learn_tokenizer(PASSAGES, VocabConfig(300, kind)), " ".join(PASSAGES)
    texts = [words * 9, "東京" * 20_000, "the" + " " * 40_000 + words, "q" * 40_000 + " " + words, "the cat"]
    assert tokenizer.first_ids_of(texts, 128) == [ids[:129] for ids in tokenizer.ids_of(texts)]
