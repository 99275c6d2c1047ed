"""A column is read as a whole: by the one reading that fits it, or not at all."""

import csv
import io
import json

import pytest

from jbert.data.checks.labels import read_numbers
from jbert.data.labelled.choices import read_choices
from jbert.data.labelled.spans import read_spans
from jbert.data.labelled.tags import read_tags
from jbert.data.labelled.texts import read_texts
from jbert.errors import UserError
from jbert.scoring.squad import answer_scores
from jbert.scoring.tags import tag_scores
from jbert.tasks.classify import Classify, ClassifyConfig
from tests.support.models import MODEL, setup_of


def as_csv(*rows):
    csv.writer(buffer := io.StringIO()).writerows(rows)
    return buffer.getvalue()


@pytest.fixture
def understood(read):
    """The output, the labels and the targets that a column of labels is trained as."""

    def train_on(labels, /, decimal=None, **settings):
        content = as_csv(("text", "label"), *((f"w{n + 5}", label) for n, label in enumerate(labels)))
        examples = read(read_texts, "a.csv", content, decimal=decimal)
        config = Classify.complete_config(ClassifyConfig(**settings), examples)
        groups = Classify(config, setup_of(MODEL)).training_sequences(examples)
        return config.output, config.labels, [group[0].targets[0].tolist() for group in groups]

    return train_on


SETS = [[1, 0, 0], [0, 1, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    "labels",
    [
        ["['a']", "['b', 'c']", "['b']"],
        ['["a"]', '["b","c"]', '["b"]'],
        ["['a']", "['b' 'c']", "['b']"],
        ["('a',)", "('b', 'c')", "('b',)"],
        ["{'a'}", "{'c', 'b'}", "{'b'}"],
        ["[a]", "[b, c]", "[b]"],
        ["__label__a", "__label__b __label__c", "__label__b"],
    ],
)
def test_lists_in_cells_are_several_labels(understood, labels):
    assert understood(labels) == understood(labels, output="labels") == ("labels", ("a", "b", "c"), SETS)


@pytest.mark.parametrize("style", ["[{}, {}, {}]", "[{}. {}. {}.]", "[{}.0, {}.0, {}.0]", "{} {} {}", "{},{},{}"])
def test_vectors_have_a_label_for_each_position(understood, style):
    labels = [style.format(*bits) for bits in SETS]
    assert understood(labels) == ("labels", ("0", "1", "2"), SETS)
    assert understood(labels, labels=("z", "y", "x"))[1:] == (("z", "y", "x"), SETS)
    with pytest.raises(UserError, match="vector has 3 entries, and there are 2 labels"):
        understood(labels, labels=("z", "y"))


def test_vectors_in_json_and_in_columns(read):
    records = [{"text": "x", "labels": [bool(bit) for bit in bits]} for bits in SETS]
    assert [example.label for example in read(read_texts, "a.jsonl", records)] == [("0",), ("1", "2"), ("1",)]
    content = as_csv(("text", "rude", "spam"), ("x", 1, 1), ("y", 0, 0))
    assert [example.label for example in read(read_texts, "a.csv", content, label_field="rude,spam")] == [
        ("rude", "spam"),
        (),
    ]


def test_lists_of_class_numbers_are_not_vectors(understood):
    assert understood(["[0]", "[0, 1]", "[1]"]) == ("labels", ("0", "1"), [[1, 0], [1, 1], [0, 1]])


@pytest.mark.parametrize(
    "line", ["{labels} {text}", "{labels}\t{text}", "{text} {labels}", "{labels} , {text}", "{labels};{text}"]
)
def test_fasttext_lines(read, line):
    rows = [("__label__a", "It rained, again"), ("__label__a __label__b", "It cleared")]
    content = "".join(line.format(labels=labels, text=text) + "\n" for labels, text in rows)
    assert [example[2:] for example in read(read_texts, "a.txt", content)] == [
        ("It rained, again", None, ("a",)),
        ("It cleared", None, ("a", "b")),
    ]
    assert [example.text for example in read(read_texts, "a.txt", content, labelled=False)] == [
        text for _, text in rows
    ]
    assert read(read_texts, "a.txt", content.split("\n")[0])[0].label == "a"


@pytest.mark.parametrize("labels", [["0,0", "2,5", "4"], ["0.0", "2.5", "4"], ["0", "2,50", "4,00"]])
def test_scores_are_a_regression_with_either_decimal_mark(understood, labels):
    assert understood(labels) == ("number", ("number",), [[0], [2.5], [4]])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["0.5", "NA", "1.5"], "line 3: the label `NA` is not a number"),
        (["0,5", "1,0", "?"], r"line 4: the label `\?` is not a number"),
        (["0,5", "1.5", "2,0"], "line 3: `1.5` is not a plain number with a decimal comma"),
        (["1,200", "900"], "could be 1200 or 1.2.*decimal=point"),
        (["a", "a|b", "b"], r"`a\|b` could be several labels or one class.*output=labels"),
        (["1", "1,2", "2"], "`1,2` could be several labels or one number"),
        (["[1, 0, 0]", "[0, 1]", "[0, 0, 1]"], "line 3: the labels are 0/1 vectors of 3"),
        (["[0.2, 0.8]", "[0.9, 0.1]"], "a probability for each class"),
        (["['a', 'b']", "['b', 'a']"], "Every training example has the same labels"),
    ],
)
def test_labels_that_fit_no_reading_or_several_are_refused(understood, labels, message):
    with pytest.raises(UserError, match=message) as refused:
        understood(labels)
    assert "skip" not in str(refused.value)


def test_the_settings_that_refusals_name_work(understood):
    assert understood(["1,200", "900.5"])[2] == [[1200], [900.5]]
    assert understood(["1,250", "900"], decimal="comma")[2] == [[1.25], [900]]
    assert understood(["1,250", "900"], decimal="point", output="number")[2] == [[1250], [900]]
    assert understood(["a", "a|b", "b"], output="labels")[1] == ("a", "b")
    assert understood(["a", "a|b", "b"], output="class")[1] == ("a", "a|b", "b")
    assert understood(["Home, garden", "Toys"])[0] == "class"
    assert read_numbers([("", "1.234,5"), ("", "−2")], None) == [1234.5, -2]


def test_labels_that_could_be_ids_are_refused_unless_they_are_named(understood):
    labels = tuple(f"item {number}" for number in range(20))
    with pytest.raises(UserError, match="a label of its own"):
        understood(labels)
    assert understood(labels, labels=labels)[1] == labels


def test_empty_texts_are_counted_and_an_empty_column_is_refused(read, caplog):
    read(read_texts, "a.csv", "text,label\nx,a\n,b\n")
    assert "1 text(s) are empty, the first at line 3" in caplog.text
    with pytest.raises(UserError, match="every text is empty"):
        read(read_texts, "a.csv", "text,label\n,a\n,b\n")


def test_a_label_named_twice_or_read_from_the_text_is_refused(understood, read):
    with pytest.raises(UserError, match="names `a` twice"):
        understood(["a", "b"], labels=("a", "b", "A"))
    with pytest.raises(UserError, match="`text` as both text_field and label_field"):
        read(read_texts, "a.csv", "text,label\nx,a\n", label_field="text")


@pytest.mark.parametrize(
    ("row", "place"), [("Total,7.5", 4), ("Average,2.5", 4), ("(text),(0-5)", 1), (",points", 1), ("Sum,", 4)]
)
def test_a_row_of_totals_or_units_is_left_out_with_a_notice(read, caplog, row, place):
    lines = ["text,score", "It rained,1.5", "It cleared,2.5", "Total,3.5"]
    assert len(read(read_texts, "a.csv", "\n".join(lines))) == 3
    lines.insert(place, row)
    assert [example.label for example in read(read_texts, "a.csv", "\n".join(lines))] == ["1.5", "2.5", "3.5"]
    assert f"line {place + 1} looks like a row of" in caplog.text
    assert len(read(read_texts, "a.csv", "\n".join(lines), labelled=False)) == 4


def questions(*rows):
    return as_csv(("question", "A", "B", "C", "answer"), *(("Which?", *row) for row in rows))


@pytest.mark.parametrize(
    "rows",
    [
        [("2", "1", "0", "2"), ("7", "1", "9", "9")],
        [("c", "b", "a", "c"), ("a", "the", "an", "an")],
        [("x", "y", "z", "1"), ("x", "y", "z", "3")],
        [("x", "y", "z", "0"), ("x", "y", "z", "2.0")],
        [("x", "y", "z", "(a)"), ("x", "y", "z", "C")],
    ],
)
def test_right_answers_are_read_in_the_way_that_fits_every_row(read, rows):
    assert [example.label for example in read(read_choices, "a.csv", questions(*rows))] == [0, 2]


def test_right_answers_that_fit_several_readings_are_refused(read):
    content = questions(("2", "5", "1", "1"), ("2", "5", "1", "2"))
    with pytest.raises(UserError, match=r"from 0 or numbers from 1 or the choices' own texts.*choice_labels=from_0"):
        read(read_choices, "a.csv", content)
    for notation, expected in {"from_0": [1, 2], "from_1": [0, 1], "text": [2, 0]}.items():
        assert [example.label for example in read(read_choices, "a.csv", content, choice_labels=notation)] == expected


def test_only_a_stray_answer_can_be_skipped(read):
    rows = [("x", "y", "z", n) for n in "123" * 5]
    kept = read(read_choices, "a.csv", questions(*rows, ("x", "y", "z", "?")), skip_bad_records=True)
    assert [example.label for example in kept] == [0, 1, 2] * 5
    with pytest.raises(UserError, match="Give all of them in one way"):
        read(read_choices, "a.csv", questions(*rows, *[("x", "y", "z", "0")] * 4), skip_bad_records=True)


@pytest.mark.parametrize(
    "choices",
    [
        {"text": ["air", "ice"], "label": ["1", "0"]},
        [{"text": "air", "label": "1"}, {"text": "ice", "label": "0"}],
        {"1": "air", "0": "ice"},
        "{'text': array(['air', 'ice'], dtype=object), 'label': array(['1', '0'], dtype=object)}",
    ],
)
def test_choices_with_their_own_labels(read, choices):
    (example,) = read(read_choices, "a.jsonl", [{"question": "Gas?", "choices": choices, "answerKey": "1"}])
    assert example.choices[example.label] == "air"


WORDS, TAGS = ("Ada", "Byron", "left"), ("B-PER", "I-PER", "O")


@pytest.mark.parametrize(
    ("name", "head", "line"),
    [
        ("a.iob2", "# sent_id = 1\n", "{n}\t{word}\t{tag}\t-\tsomeone"),
        ("a.bio", "", "{tag}\t{word}"),
        ("a.txt", "", "{tag} {word}"),
        ("a.txt", "", "{word} {tag} NN"),
        ("a.txt", "", "{word} NN B-NP {tag} 17"),
        ("a.tsv", "#\thttp://a\t[2020]\n", "{n}\t{word}\t{tag}\tO"),
        ("a.tsv", "word\ttag\tsentence_id\n", "{word}\t{tag}\t1"),
        ("a.tsv", "# from us\nword\ttag\tsentence_id\n", "{word}\t{tag}\t1"),
        ("a.tsv", "tag\tword\tchecked by\n", "{tag}\t{word}\tB-TEAM"),
    ],
)
def test_the_column_that_holds_tags_is_used(read, name, head, line):
    lines = [line.format(n=n, word=word, tag=tag) for n, (word, tag) in enumerate(zip(WORDS, TAGS, strict=True), 1)]
    content = head + "\n".join(lines) + "\n\n" + ("" if "word" in head else head + "\n".join(lines))
    assert {example[2:4] for example in read(read_tags, name, content)} == {(WORDS, TAGS)}


@pytest.mark.parametrize("content", ["Ada B-PER B-ORG\nleft O O\n", "Ada PROPN NNP\nleft VERB VBD\n"])
def test_two_columns_of_tags_are_refused(read, content):
    with pytest.raises(UserError, match=r"could be in column 2 \(.*\) or 3 \(.*label_field=NUMBER"):
        read(read_tags, "a.conll", content)
    assert read(read_tags, "a.conll", content, label_field="2")[0].tags[0] == content.split()[1]


@pytest.mark.parametrize("spelt", ["b-per i-per o", "B_PER I_PER 0", "PER-B PER-I O", "B-Per I-per O"])
def test_one_tag_has_one_spelling(read, spelt):
    records = [{"words": WORDS, "tags": tags} for tags in (spelt, TAGS)]
    assert {example.tags for example in read(read_tags, "a.jsonl", records)} == {TAGS}


def test_a_stray_tag_does_not_turn_entities_into_words(read):
    with pytest.raises(UserError, match="line 2: `PER` is not an entity tag"):
        read(read_tags, "a.jsonl", [{"words": WORDS, "tags": tags} for tags in (TAGS, "PER O O")])


def test_bmes_entities_are_scored_as_seqeval_scores_iobes():
    from seqeval.metrics import f1_score

    sides = [["B-A M-A E-A O B-B M-B E-B S-A".split()], ["B-A M-A E-A O B-B E-B O S-A".split()]]
    renamed = [[[tag.replace("M-", "I-") for tag in side[0]]] for side in sides]
    assert tag_scores(*sides)["f1"] == pytest.approx(f1_score(*renamed)) == pytest.approx(2 / 3)


TEXT = "🙂 Ada Byron left."
VALUE = {"start": 3, "end": 12, "text": "Ada Byron", "labels": ["PER"]}  # as JavaScript counts


@pytest.mark.parametrize(
    "record",
    [
        {"text": TEXT, "label": [[2, 11, "PER"]]},
        {"data": TEXT, "label": [[2, 12, "PER"]]},
        {"text": TEXT, "entities": [{"id": 1, "label": "PER", "start_offset": 2, "end_offset": 11}], "relations": []},
        {"text": TEXT, "spans": [{"start": 2, "end": 11, "label": "PER"}], "tokens": [{"text": "🙂"}]},
        {"text": TEXT, "label": [VALUE], "annotator": 1},
        {"text": TEXT, "label": json.dumps([VALUE])},
        {"data": {"text": TEXT}, "annotations": [{"result": [{"value": VALUE, "type": "labels"}]}]},
    ],
)
def test_character_spans_become_word_tags(read, record):
    words = ("🙂", "Ada", "Byron", "left", ".")
    assert read(read_tags, "a.jsonl", [record])[0][2:4] == (words, ("O", "B-PER", "I-PER", "O", "O"))
    assert read(read_tags, "a.jsonl", [record], labelled=False)[0][2:4] == (words, None)


def test_character_spans_that_do_not_fit_words(read, caplog):
    (example,) = read(read_tags, "a.jsonl", [{"text": "Kielers Bo", "label": [[0, 4, "LOC"], [8, 10, "LOC"]]}])
    assert example[2:4] == (("Kiel", "ers", "Bo"), ("B-LOC", "O", "B-LOC"))
    assert "the word is split there" in caplog.text
    for spans, message in [([[0, 4, "A"], [2, 6, "B"]], "overlap"), ([[0, 99, "A"]], "outside the text")]:
        with pytest.raises(UserError, match=message):
            read(read_tags, "a.jsonl", [{"text": "Kielers", "label": spans}])


def test_what_was_rejected_or_never_annotated_is_not_trained_on(read):
    records = [{"text": "x", "label": "a", "answer": answer, "_input_hash": 1} for answer in ("accept", "reject")]
    assert len(read(read_texts, "a.jsonl", records)) == 1
    tasks = [{"data": {"text": TEXT}, "annotations": done} for done in ([{"result": [{"value": VALUE}]}], [])]
    assert len(read(read_tags, "a.json", json.dumps(tasks))) == 1


@pytest.mark.parametrize("name", ["a.txt", "a.tsv"])
@pytest.mark.parametrize(("opening", "ids"), [("{}\t", ["0", "1"]), ("\t", [None] * 2), ("  ", [None] * 2)])
def test_each_line_to_tag_gets_one_prediction(read, name, opening, ids):
    content = "".join(f"{opening.format(n)}{text}\n" for n, text in enumerate(["Ada left town.", "It rained."]))
    examples = read(read_tags, name, content, labelled=False)
    assert [example.words for example in examples] == [("Ada", "left", "town", "."), ("It", "rained", ".")]
    assert [example.id for example in examples] == ids


@pytest.mark.parametrize(
    "answers",
    [
        "{'text': ['[1]'], 'answer_start': [8]}",
        "{'text': array(['[1]'], dtype=object), 'answer_start': array([8], dtype=int32)}",
        '[{"text": "[1]", "answer_start": 8}]',
        "{'text': ['[1]'], 'answer_start': [np.int64(8)]}",
    ],
)
def test_answers_printed_into_cells(read, answers):
    rows = [("Which?", "[1] and [1]", given) for given in (answers, "[1]", "{'text': [], 'answer_start': []}")]
    examples = read(read_spans, "a.csv", as_csv(("question", "context", "answers"), *rows))
    assert [example.answers for example in examples] == [(("[1]", 8),), (("[1]", 0),), ()]


def test_answers_without_spaces_are_scored_by_character():
    scores = answer_scores([["白河市"], ["春雨"], ["2008年"]], ["白河市北區", "《春雨》", "2008"])
    assert scores == pytest.approx({"exact_match": 1 / 3, "f1": (0.75 + 1 + 2 / 3) / 3})
