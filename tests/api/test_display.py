import json

import numpy as np
import pytest
import transformers

import jbert as api
from tests.support.helpers import succeeds
from tests.support.published import publish


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    def names_everything(model):
        model.classifier.bias[1] = 99

    folder, labels = tmp_path_factory.mktemp("tagger"), {0: "O", 1: "B-<i>", 2: "I-<i>"}
    publish(folder, "BertForTokenClassification", change=names_everything, id2label=labels)
    return folder


def test_entities_point_at_their_characters(tagger, tmp_path):
    text, model = "  😀 the\tthe <b>cat's", api.load(tagger)
    found = model.predict(text)
    assert found["text"] == text
    assert [text[entity["char_start"] : entity["char_end"]] for entity in found["entities"]] == found["words"]
    assert [entity["char_start"] for entity in found["entities"][:3]] == [2, 4, 8]
    assert [entity["char_start"] for entity in model.predict(("the", "the"))["entities"]] == [0, 4]
    (rows := tmp_path / "in.jsonl").write_text(json.dumps({"text": text}))
    succeeds("predict", f"--model={tagger}", f"--input={rows}", f"--output={tmp_path / 'out.jsonl'}")
    assert json.loads((tmp_path / "out.jsonl").read_text())["entities"] == found["entities"]


def test_pictures_keep_the_users_text_as_text(tagger):
    model = api.load(tagger)
    found = model.predict(["the <b> cat"])
    for page in (found._repr_html_(), found[0]._repr_html_(), model._repr_html_()):
        assert "&lt;i&gt;" in page
        assert "<i>" not in page
    assert found._repr_html_().count("<mark") == len(found[0]["entities"])
    attention = model.attention("the cat")
    assert attention._repr_png_().startswith(b"\x89PNG")
    np.testing.assert_array_equal(attention.picture(-1).axes[1].images[0].get_array(), attention.weights[-1, 1])


@pytest.mark.parametrize("max_length", [None, 9])
@pytest.mark.parametrize("pairs", [None, ["the dog", "the river sees the garden"]])
def test_a_padded_batch_is_that_of_transformers(tagger, pairs, max_length):
    texts, model = ["The cat sees the dog. The doctor paints.", "Zebra"], api.load(tagger)
    options = dict(padding="max_length", truncation=True, max_length=max_length) if max_length else dict(padding=True)
    expected = transformers.AutoTokenizer.from_pretrained(tagger)(texts, pairs, **options)
    found = model.tokenizer.encode_batch(texts, pairs, max_length)
    assert {name: rows.tolist() for name, rows in found.items()} == {name: expected[name] for name in found}
    assert ("token_type_ids" in found) == bool(pairs)


def test_rows_past_the_last_position_are_refused(tagger):
    model = api.load(tagger)
    with pytest.raises(api.UserError, match="72 tokens, and the model has 64"):
        model.module.apply({"params": model.params}, **model.tokenizer.encode_batch(["cat " * 70]))
