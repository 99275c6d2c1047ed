"""The four tasks by themselves: losses against Transformers', and predictions from logits that are given."""

import jax
import numpy as np
import pytest
import torch

from jbert.config import Architecture, FinetuneConfig
from jbert.data.labelled.choices import ChoiceExample
from jbert.data.labelled.spans import Answer, SpanExample
from jbert.data.labelled.tags import TagExample
from jbert.data.labelled.texts import TextExample
from jbert.data.rows.example_rows import ExampleRows
from jbert.errors import UserError
from jbert.families import bert
from jbert.families.naming import Naming
from jbert.loading.sources import load_weights
from jbert.tasks import TASKS
from jbert.tasks.base.task import Setup
from tests.support.helpers import NOUNS
from tests.support.models import assert_trees_close, gradients_of, make_trainer
from tests.support.published import TOKENIZER, publish


def make(name, seq_len=64, model=Architecture(), **settings):  # noqa: B008
    return TASKS[name](FinetuneConfig(task=name, **settings), Setup(model, TOKENIZER, seq_len))


def texts(*labels):
    return [
        TextExample(f"line {n}", None, "the cat " * (n + 1), "the dog" if n else None, label)
        for n, label in enumerate(labels)
    ]


def question(context, answer):
    answers = (Answer(answer, context.index(answer)),) if answer else ()
    return SpanExample("line 1", None, "the cat?", context, answers)


LOSSES = {
    "class": ("classify", "BertForSequenceClassification", 3, texts("2", "0", "1")),
    "labels": ("classify", "BertForSequenceClassification", 3, texts(("0", "2"), (), "1; 2")),
    "number": ("classify", "BertForSequenceClassification", 1, texts("0.5", "-2", "3")),
    "choice": (
        "choice",
        "BertForMultipleChoice",
        1,
        [ChoiceExample("", None, "the", tuple(NOUNS[n : 2 * n + 2]), n) for n in range(3)],
    ),
    "span": (
        "span",
        "BertForQuestionAnswering",
        2,
        [question("the dog sees the zebra.", "the zebra"), question("the dog", "")],
    ),
    "tag": (
        "tag",
        "BertForTokenClassification",
        3,
        [TagExample("", 0, ("zebra", "sees"), ("2", "0")), TagExample("", 1, ("a",), ("1",))],
    ),
}


@pytest.mark.parametrize("case", LOSSES)
def test_packed_losses_and_gradients_are_those_of_transformers(case, tmp_path):
    name, architecture, outputs, examples = LOSSES[case]
    problem = {"problem_type": "multi_label_classification"} if case == "labels" else {}
    theirs, weights = publish(tmp_path, architecture, num_labels=outputs, **problem), load_weights(tmp_path)
    task = TASKS[name](weights.finetune, Setup(weights.network.architecture, TOKENIZER, 64))
    rows = ExampleRows(task.training_sequences(examples), name, batch_size=8, steps=1, seed=0)
    batch = task.prepare(rows(np.arange(rows.lay_out(2, 64, 0).rows)), None)
    assert batch.tokens.segment_ids.max() > 1
    gradients, stats = gradients_of(make_trainer(task), weights.params, batch)

    def loss_and_weight(number, example):
        """Their inputs and labels are made here, from the example alone."""
        sides = {
            "choice": lambda: [(example.context, choice) for choice in example.choices],
            "span": lambda: [(example.question, example.context)],
            "tag": lambda: [(" ".join(example.words), None)],
        }.get(name, lambda: [(example.text, example.pair)])()
        ids = torch.tensor([TOKENIZER.encode(*side) for side in sides])
        is_separator = (ids == TOKENIZER.sep_id).long()
        inputs = dict(input_ids=ids, token_type_ids=is_separator.cumsum(1) - is_separator)
        if case == "span":
            inputs |= dict(
                start_positions=torch.tensor([[8], [0]][number]), end_positions=torch.tensor([[13], [0]][number])
            )
        elif case == "choice":
            inputs = {key: rows[None] for key, rows in inputs.items()} | dict(labels=torch.tensor([number]))
        else:
            labels = {
                "class": [2, 0, 1],
                "labels": [[1.0, 0, 1], [0.0, 0, 0], [0.0, 1, 1]],
                "number": [0.5, -2.0, 3.0],
                "tag": [[-100, 2, -100, -100, -100, -100, 0, -100], [-100, 1, -100]],
            }
            inputs["labels"] = torch.tensor([labels[case][number]])
        return theirs(**inputs).loss, len(example.words) if case == "tag" else 1

    found = [loss_and_weight(*entry) for entry in enumerate(examples)]
    loss = sum(loss * weight for loss, weight in found) / sum(weight for _, weight in found)
    loss.backward()
    assert stats["loss"].total == pytest.approx(loss.item(), abs=1e-5)
    expected = {key: parameter.grad.numpy() for key, parameter in theirs.named_parameters()}
    assert_trees_close(Naming(bert.FAMILY, task.network.architecture).to_tensors(gradients), expected)


def predict_from_targets(task, examples, logits_of):
    """Predictions from the logits of a model that has learnt its training targets perfectly."""
    units = iter(task.training_sequences(examples))
    logits = {}
    predictions = []
    for example, (sequences, to_probabilities) in zip(examples, task.queries(examples), strict=True):
        logits |= {id(tokens): logits_of(next(units)[0]) for tokens in sequences if id(tokens) not in logits}
        predictions.append(
            task.predict(example, task.mean([to_probabilities([logits[id(tokens)] for tokens in sequences])]))
        )
    return predictions


def pointing(tokens):
    logits = np.zeros((len(tokens.ids), 2))
    logits[tokens.targets[0].astype(int), [0, 1]] = 9
    return logits


@pytest.mark.parametrize("no_answer", [False, True])
def test_perfect_logits_give_every_answer_as_the_context_has_it(no_answer):
    words = [f"{noun} {other}" for noun in NOUNS[:6] for other in NOUNS[6:]]
    context = "Zoë  Müller, " + " ".join(words) + " 首都是北京。"
    answers = ["Zoë  Müller", "Zoë", "北京", "京。", *words, *[""] * no_answer]
    examples = [question(context, answer) for answer in answers]
    task = make("span", seq_len=32, window_step=7, no_answer=no_answer)
    assert len(task.queries(examples)[0][0]) > 5
    predictions = predict_from_targets(task, examples, pointing)
    assert [found["answer"] for found in predictions] == answers
    assert task.score(examples, predictions) == {"exact_match": 1, "f1": 1}


def test_an_answer_has_at_most_thirty_pieces():
    example, task = question("cat " * 50, "cat"), make("span")
    (((tokens,), to_probabilities),) = task.queries([example])
    logits = np.zeros((len(tokens.ids), 2))
    logits[tokens.second, 0], logits[:, 1] = 99, np.arange(len(logits))
    assert task.predict(example, to_probabilities([logits]))["answer"].count("cat") == 30


@pytest.mark.parametrize("context", [False, True])
def test_every_word_gets_its_own_tag(context):
    long = tuple(np.random.default_rng(0).choice(["cat", "zebra", "x" * 90], 300).tolist())
    cycle = ("O", "B-LOC", "I-LOC", "B-PER", "O", "O", "B-PER")
    examples = [
        TagExample("", 0, ("Ada", "\u200b", "left"), ("I-PER", "B-PER", "O")),
        TagExample("", 0, ("#", "cat"), ("O", "I-LOC")),
        TagExample("", 0, long, (cycle * 43)[:300]),
        TagExample("", 1, (), ()),
    ]
    labels = TASKS["tag"].complete_config(FinetuneConfig(), examples).labels
    task = make("tag", labels=labels, context=context)
    predictions = predict_from_targets(task, examples, lambda tokens: np.eye(5)[tokens.targets[:, 0].astype(int)])
    expected = [["B-PER", "B-PER", "O"], ["O", "B-LOC"], list(examples[2].tags), []]
    assert [found["tags"] for found in predictions] == expected
    assert predictions[1]["entities"] == [
        {"type": "LOC", "text": "cat", "start": 1, "end": 2, "char_start": 2, "char_end": 5}
    ]
    assert task.score(examples, predictions)["f1"] == 1
    assert len(task.training_sequences(examples[:2])) == (1 if context else 2)


def test_labels_are_matched_by_name_and_an_unseen_one_is_refused_with_its_line():
    task = make("classify", labels=("Yes", "no"), output="class")
    assert [unit[0].targets.item() for unit in task.training_sequences(texts("NO", " yes", "1", "Yes"))] == [1, 0, 1, 0]
    with pytest.raises(UserError, match="line 1: the label `maybe` is not one of the model's: Yes, no"):
        task.check(texts("no", "maybe"))
    with pytest.raises(UserError, match="`0`"):
        make("classify", labels=("1", "2"), output="class").check(texts("0"))

    other = make("classify", labels=("NO", "yes"), output="class")
    outputs = [
        each.queries(texts("no"))[0][1]([np.log([odds])]) for each, odds in [(task, [0.6, 0.4]), (other, [0.9, 0.1])]
    ]
    assert task.predict(None, task.mean(outputs))["probabilities"] == pytest.approx({"Yes": 0.35, "no": 0.65})


@pytest.mark.parametrize(
    ("labels", "output", "names"),
    [
        (["b", "A", "a"], "class", ("A", "b")),
        (["é", "e\u0301", "x"], "class", ("x", "é")),
        (["10", "9", "9.0"], "class", ("9", "10")),
        (["1", "2.5"], "number", ("number",)),
        ([("x",), ("x", "y")], "labels", ("x", "y")),
    ],
)
def test_the_labels_say_what_kind_of_output_is_wanted(labels, output, names):
    config = TASKS["classify"].complete_config(FinetuneConfig(), texts(*labels))
    assert (config.output, config.labels) == (output, names)


def test_constant_predictions_draw_a_warning_and_a_matthews_correlation_of_zero(caplog):
    scores = make("classify", labels=("a", "b"), output="class").score(texts("a", "b", "a"), [{"label": "a"}] * 3)
    assert scores["matthews"] == 0
    assert "answers `a` to all 3 examples" in caplog.text


def test_cut_texts_are_counted(caplog):
    task = make("classify", seq_len=8, labels=("a", "b"), output="class")
    task.training_sequences(texts("a", "b", "a"))
    task.log_notes()
    assert (
        "2 text(s) cut to 8 tokens, 67% of 3. To keep more, train with a higher train.seq_len, up to 512."
        in caplog.text
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"frozen_layers": 1}, [0, 0, 1, 1]),
        ({"feature_layers": (-1, -2)}, [0, 0, 0, 1]),
        ({"layer_decay": 0.5}, [1 / 8, 1 / 4, 1 / 2, 1]),
    ],
    ids=["frozen", "features", "decay"],
)
@pytest.mark.slow
def test_each_part_moves_by_its_share_of_the_rate(settings, expected):
    model = Architecture(layers=2, hidden=8, heads=2, feed_forward=8, max_positions=64, init_std=0.5)
    task = make("classify", model=model, labels=("a", "b"), output="class", **settings)
    rows, trainer = ExampleRows(task.training_sequences(texts("a", "a")), "classify", 2, 1, 0), make_trainer(task)
    before = jax.tree.map(np.array, (state := trainer.init()).params)
    state, _ = trainer.step(trainer.vectors.join(state), rows(np.arange(rows.lay_out(1, 8, 0).rows)))
    after = trainer.vectors.split(state.params)
    moved = jax.tree.map(lambda old, new: float(np.abs(new - old).max()), before, after)
    parts = [moved["encoder"]["embeddings"], *moved["encoder"]["layers"].values(), moved["classify"]]
    # Adam's first step moves a weight by the rate.
    assert [max(jax.tree.leaves(part)) / 0.01 for part in parts] == pytest.approx(expected, rel=0.03, abs=0)
    assert ("mix" in moved and moved["mix"]["logits"] > 0) == ("feature_layers" in settings)


def test_unanswerable_questions_draw_a_warning_if_the_model_must_answer(caplog):
    task = make("span")
    task.check([question("the cat", ""), question("the cat", "cat")])
    task.log_notes()
    assert "1 question(s) have no answer" in caplog.text
