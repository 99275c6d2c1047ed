import numpy as np
import pytest

from jbert.config import FieldConfig
from jbert.data.labelled.spans import read_spans
from jbert.data.labelled.tags import read_tags
from jbert.data.labelled.texts import read_texts
from jbert.data.sources.find import find_files
from jbert.errors import UserError

START = "-DOCSTART- -X- O O\n\n"
CONLL = f"{START}Ada NNP I-NP I-PER\nleft VBD I-VP O\n\n# # I-NP O\n\n{START}Bo NNP I-NP I-PER"
WORDS, TAGS = ("Review", "\u200b", "#", '"'), ("B-PER", "O", "O", "O")


def test_conll_2003(read):
    examples = read(read_tags, "eng.testa", CONLL)
    expected = [(0, ("Ada", "left"), ("I-PER", "O")), (0, ("#",), ("O",)), (1, ("Bo",), ("I-PER",))]
    assert [example[1:4] for example in examples] == expected
    assert examples[1].place.endswith("line 6")
    for field, tags in [("pos", ("NNP", "VBD")), ("3", ("I-NP", "I-VP")), ("ner", ("I-PER", "O"))]:
        assert read(read_tags, "eng.testa", CONLL, label_field=field)[0].tags == tags


def test_conll_u(read):
    rows = [("1-2", "Don't", "_"), ("1", "Do", "AUX"), ("2", "n't", "PART"), ("2.1", "go", "VERB")]
    sentence = "# text = Don't\n" + "".join(f"{n}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for n, word, tag in rows) + "\n"
    examples = read(read_tags, "a.conllu", f"# newdoc id = a\n{sentence * 2}# newdoc\n{sentence}")
    assert [example[1:4] for example in examples] == [(n, ("Do", "n't"), ("AUX", "PART")) for n in (0, 0, 1)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", 'Review\tB-PER\r\n\u200b\tO\r\n#\tO\r\n"\tO\r\n\t\r\n' * 2),
        ("a.tsv", 'Review\tB-PER\n\u200b\tO\n#\tO\n"\tO\n\n' * 2),
        ("a.tsv", "word\ttag\n" + 'Review\tB-PER\n\u200b\tO\n#\tO\n"\tO\n\n' * 2),
        ("a.tsv", "text\ttags\n" + 'Review \u200b # "\tB-PER O O O\n' * 2),
        ("a.jsonl", [{"tokens": WORDS, "pos_tags": [1] * 4, "ner_tags": TAGS}] * 2),
        (
            "a.csv",
            "tokens,tags\n" + f"\"{str(list(WORDS)).replace(chr(34), chr(34) * 2)}\",['B-PER' 'O' 'O' 'O']\n" * 2,
        ),
        ("a.csv", "Sentence #,Word,Tag\n" + "".join(f'{n},Review,B-PER\n,\u200b,O\n,#,O\n,"""",O\n' for n in "12")),
    ],
)
def test_every_word_keeps_its_tag(read, name, content):
    assert [example[1:4] for example in read(read_tags, name, content)] == [(0, WORDS, TAGS), (1, WORDS, TAGS)]
    assert [example[2:4] for example in read(read_tags, name, content, labelled=False)] == [(WORDS, None)] * 2


def test_plain_text_is_split_into_words_and_punctuation(read):
    examples = read(read_tags, "a.txt", "Zoë left, sadly.\n\nकिताबें 北京\n", labelled=False)
    assert [example.words for example in examples] == [("Zoë", "left", ",", "sadly", "."), (), ("किताबें", "北", "京")]


def test_a_sentence_keeps_its_id_and_takes_none_from_its_words(read):
    (sentence,) = read(read_tags, "a.csv", "id,text\n007,Ada left\n", labelled=False)
    (gathered,) = read(read_tags, "a.csv", "id,sentence_id,word,tag\n1,1,Ada,O\n2,1,left,O\n")
    assert (sentence.id, gathered.id) == ("007", None)


def test_a_word_without_a_tag_spoils_its_sentence(read):
    content = "Ada B-PER\nleft\n\nBo B-PER\nran O\n"
    assert [example.words for example in read(read_tags, "a.txt", content, skip_bad_records=True)] == [("Bo", "ran")]
    with pytest.raises(UserError, match="line 2: not 2 columns"):
        read(read_tags, "a.txt", content)
    with pytest.raises(UserError, match="line 1: not one tag for each word"):
        read(read_tags, "a.jsonl", [{"words": "Ada left", "tags": "O"}])


def test_a_tfds_data_set_gives_its_class_names(tmp_path):
    from tests.support.datasets import tfds

    kinds = tfds.features
    features = {
        "context": kinds.Text(),
        "question": kinds.Text(),
        "answers": kinds.Sequence({"text": kinds.Text(), "answer_start": np.int32}),
        "label": kinds.ClassLabel(names=["bad", "good"]),
        "tokens": kinds.Sequence(kinds.Text()),
        "ner": kinds.Sequence(kinds.ClassLabel(names=["O", "B-PER"])),
    }
    answers = {"text": ["left"], "answer_start": [4]}
    record = dict(context="Zoë left", question="Did?", answers=answers, label=1, tokens=["Zoë", "left"], ner=[1, 0])
    with tfds.core.registered.skip_registration():

        class Marked(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                return tfds.core.DatasetInfo(builder=self, features=kinds.FeaturesDict(features))

            def _split_generators(self, _):
                return {"train": self._generate_examples()}

            def _generate_examples(self):
                yield 0, record

    builder = Marked(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    files = find_files([f"tfds:{builder.data_path}"])
    assert next(read_tags(files, FieldConfig(label_field="ner"), True))[2:4] == (("Zoë", "left"), ("B-PER", "O"))
    assert next(read_texts(files, FieldConfig(text_field="context"), True))[2:] == ("Zoë left", None, "good")
    assert next(read_spans(files, FieldConfig(), True)).answers == (("left", 4),)
