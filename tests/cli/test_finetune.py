import itertools
import json
import shutil
import zipfile

import jax
import numpy as np
import pytest
import transformers

import jbert as api
from jbert.config.loading import read_config, shipped_names
from jbert.inference.placed import Predictor, combine
from jbert.loading.sources import load_weights
from jbert.models import batching
from jbert.tasks import TASKS
from jbert.training.records import read_metrics
from tests.support.helpers import NOUNS, VERBS, jbert, refusal
from tests.support.models import make_trainer
from tests.support.workdirs import assert_same_run

ANIMALS, THINGS = NOUNS[:2], NOUNS[2:]


def sentences(subjects, count):
    words = itertools.cycle(itertools.product(THINGS, VERBS, subjects))
    return [f"The {subject} {verb} the {thing}." for thing, verb, subject in itertools.islice(words, count)]


def train(config, encoder, data, workdir, **settings):
    settings = {"init": encoder, "data.train": data, "train.seq_len": 32, "optimizer.learning_rate": 0.01} | settings
    return [
        "train",
        "--config.data.keep_overlap=true",
        f"--config=finetune/{config}",
        f"--workdir={workdir}",
        *(f"--config.{k}={v}" for k, v in settings.items()),
    ]


@pytest.fixture(scope="module")
def classifier(encoder, tmp_path_factory):
    """Trained on 500 rows of one label and then 500 of the other, in a folder laid out as GLUE's are."""
    folder = tmp_path_factory.mktemp("classifier")
    for split, count in {"train": 500, "dev": 7}.items():
        rows = [f"{text}\t{label}\n" for label in ("cat", "dog") for text in sentences([label], count)]
        (folder / f"{split}.tsv").write_text("sentence\tlabel\n" + "".join(rows))
    (folder / "test.tsv").write_text("index\tsentence\n0\tThe dog.\n")
    command = train("classify", encoder, folder, folder / "run")
    outcome = jbert(*command)
    assert outcome.status == 0, outcome.err
    return folder, command, outcome


def test_sorted_rows_are_learnt_and_the_best_checkpoint_is_kept(classifier):
    folder, _, outcome = classifier
    scores = {line["step"]: line["eval/accuracy"] for line in read_metrics(folder / "run") if "eval/accuracy" in line}
    best = max(scores, key=scores.get)
    assert (list(scores), scores[best]) == ([32, 64, 96, 128], 1)
    assert best < 128
    assert {path.name for path in (folder / "run" / "checkpoints").iterdir()} == {str(best), "128"}
    assert load_weights(folder / "run").history["step"] == best
    assert f"The best checkpoint is of step {best}" in outcome.out
    assert "started at random: classify." in outcome.err


def test_a_fine_tuning_run_resumes_bit_for_bit_and_refuses_other_examples(classifier, tmp_path):
    folder, command, _ = classifier
    workdir = shutil.copytree(folder / "run", tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints" / "128")
    assert "resuming from step" in jbert(*command, f"--workdir={workdir}").err
    assert_same_run(workdir, folder / "run", 128)
    (tmp_path / "train.tsv").write_text((folder / "train.tsv").read_text().replace("river", "island"))
    other = [f"--config.data.train={tmp_path / 'train.tsv'}", f"--config.data.eval={folder / 'dev.tsv'}"]
    assert "the training text" in refusal(*command, f"--workdir={workdir}", *other)


def test_evaluate_predict_and_a_pipeline_on_the_export(classifier, tmp_path):
    folder, _, _ = classifier
    model = f"--model={folder / 'run'}"
    (tmp_path / "mine.csv").write_text("label;text\nDOG;The dog sees the river.\nCat;The dog sees the river.\n")
    figures = json.loads(jbert("evaluate", model, f"--data={tmp_path / 'mine.csv'}", "--json").out)
    assert figures.pop("intervals")["accuracy"] == [0, 1]
    assert figures == {"accuracy": 0.5, "f1": 2 / 3, "matthews": 0, "examples": 2}
    assert (
        "true \\ predicted  cat  dog\ncat                 7    0"
        in jbert("evaluate", model, f"--data={folder / 'dev.tsv'}").out
    )

    assert jbert("export", model, f"--output={tmp_path / 'hf'}").status == 0
    both = [model, f"--model={tmp_path / 'hf'}"]
    jbert("predict", *both, f"--input={folder / 'test.tsv'}", f"--output={tmp_path / 'out.json'}")
    (ours,) = json.loads((tmp_path / "out.json").read_text())
    (theirs,) = transformers.pipeline("text-classification", str(tmp_path / "hf"))("The dog.")
    assert (ours["id"], ours["label"]) == ("0", theirs["label"])
    assert ours["probability"] == pytest.approx(theirs["score"], abs=1e-5)


def test_thirteen_examples_come_back_in_order_at_any_batch_size_on_any_devices(classifier, monkeypatch):
    weights = load_weights(classifier[0] / "run")
    task = weights._replace(seq_len=32).task()
    texts = [f"The {ANIMALS[n % 3 == 0]} sees the river{' the' * (12 + n)}." for n in range(13)]
    examples = [task.example(text, "") for text in texts]
    model = api.load(classifier[0] / "run")
    alone = [model.predict(text)["probabilities"]["cat"] for text in texts]
    assert len(set(alone)) == 13
    for rows, devices in [(1, 1), (4, 1), (8, 1), (1, 4), (2, 4)]:
        monkeypatch.setattr(batching, "_TOKENS_ON_CPU", 32 * rows)
        outputs = Predictor(task, make_trainer(mesh=(devices, 1, 1)).mesh)(weights.params, examples)
        assert [found["probabilities"]["cat"] for found in combine(task, examples, [outputs])] == pytest.approx(
            alone, abs=1e-5
        )


def test_mistakes_are_refused(classifier, encoder, tmp_path):
    folder, command, _ = classifier
    (tmp_path / "odd.csv").write_text("text,label\nThe cat.,cat\nThe cow.,cow\n")
    command = [*command, f"--workdir={tmp_path / 'run'}"]
    assert "odd.csv, line 3: the label `cow`" in refusal(*command, f"--config.data.eval={tmp_path / 'odd.csv'}")
    assert "accuracy, f1, matthews" in refusal(*command, "--config.finetune.metric=pearson")
    assert "1 or fewer" in refusal(*command, "--config.finetune.frozen_layers=2")
    assert "--config.init=MODEL" in refusal(*command, "--config.init=None")
    evaluate = ["evaluate", f"--data={tmp_path / 'odd.csv'}"]
    assert "odd.csv, line 3" in refusal(*evaluate, f"--model={folder / 'run'}")
    assert "not fine-tuned" in refusal(*evaluate, f"--model={encoder}")
    assert "for the task `span`" in refusal(*evaluate, f"--model={folder / 'run'}", "--task=squad")
    assert "Choose from: choice" in refusal(*evaluate, f"--model={encoder}", "--task=imagenet")


def test_every_shipped_config_needs_only_a_model_and_data():
    names = [name for name in shipped_names() if name.startswith("finetune/")]
    assert len(names) == 21
    for name in names:
        config = read_config(name, {"init": "model", "data.train": "data"})
        config.require_inputs()
        assert (config.finetune.task in TASKS, config.train.steps, config.optimizer.learning_rate) == (True, None, None)


def records(task):
    for subject in ANIMALS:
        for text in sentences([subject], 60):
            words = text.replace(".", " .").split()
            yield {
                "choice": {
                    "context": text,
                    "choices": ["river", "engine"][:: 1 if subject == "cat" else -1],
                    "label": int(subject != "cat"),
                },
                "span": {"question": "Who?", "context": text, "answers": {"text": [subject], "answer_start": [4]}},
                "tag": {"tokens": words, "tags": ["B-PET" if word == subject else "O" for word in words]},
            }[task]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "metric", "given", "key", "expected"),
    [
        ("choice", "accuracy", {"context": "The cat.", "choices": ["engine", "river"]}, "text", "river"),
        ("span", "exact_match", {"question": "Who?", "context": "The Dog sees the river."}, "answer", "Dog"),
        ("tag", "f1", "The dog sees the river.", "tags", ["O", "B-PET", "O", "O", "O", "O"]),
    ],
)
def test_a_task_is_learnt_and_exported(encoder, tmp_path, task, metric, given, key, expected):
    (data := tmp_path / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records(task)))
    settings = {"train.steps": 40, "train.batch_size": 16}
    settings |= {"mesh.fsdp": 2, "train.micro_batches": 2} if task == "choice" else {}  # whose rivals must share a row
    outcome = jbert(*train(task, encoder, data, tmp_path / "run", **settings))
    assert "examples are held out" in outcome.err
    assert jbert("export", f"--model={tmp_path / 'run'}", f"--output={tmp_path / 'hf'}").status == 0
    assert json.loads(jbert("evaluate", f"--model={tmp_path / 'hf'}", f"--data={data}", "--json").out)[metric] > 0.95
    assert api.load(tmp_path / "hf").predict(given)[key] == expected
    if task == "tag":
        assert [found["entity"] for found in transformers.pipeline("ner", str(tmp_path / "hf"))(given)] == ["B-PET"]


@pytest.mark.slow
def test_one_fine_tuned_model_starts_the_next(classifier, tmp_path):
    first, settings = classifier[0] / "run", {"train.steps": 1, "optimizer.learning_rate": 0}
    assert "started at random" not in jbert(*train("classify", first, classifier[0], tmp_path, **settings)).err
    jax.tree.map(np.testing.assert_array_equal, *(load_weights(run).params for run in (first, tmp_path)))


@pytest.mark.slow
def test_features_from_a_mix_of_layers_export_where_a_format_can_hold_them(classifier, tmp_path):
    assert jbert(*classifier[1], f"--workdir={tmp_path / 'run'}", "--config.finetune.feature_layers=0,-1").status == 0
    export = ["export", f"--model={tmp_path / 'run'}", f"--output={tmp_path / 'out'}"]
    assert "--format=onnx" in refusal(*export)
    assert "In ONNX Runtime" in jbert(*export, "--format=onnx").err


@pytest.mark.slow
def test_a_sweep_prints_its_table_writes_a_submission_and_resumes(classifier, encoder, tmp_path):
    glue = tmp_path / "glue"
    (glue / "SST-2").mkdir(parents=True)
    for file in classifier[0].glob("*.tsv"):
        (glue / "SST-2" / file.name).write_text(file.read_text().replace("\tcat", "\t0").replace("\tdog", "\t1"))
    command = ["sweep", f"--model={encoder}", f"--data={glue}", f"--workdir={tmp_path / 'sweep'}"]
    assert "RTE/train.tsv" in refusal(*command, "--tasks=rte")
    command += ["--learning-rates=0,0.01", "--seeds=1", "--config.train.seq_len=32"]
    first = jbert(*command)
    assert first.out.split("\n")[1].split()[-2:] == ["100.0", "100.0"], first
    assert "BERT-base, test" in first.out
    with zipfile.ZipFile(tmp_path / "sweep" / "submission.zip") as archive:
        assert archive.read("SST-2.tsv") == b"index\tprediction\n0\t1\n"
    again = jbert(*command, "--json")
    assert "Compiling" not in again.err
    assert json.loads(again.out)["scores"] == {"SST-2": {"median": 1, "seeds": [1], "learning_rate": 0.01}}

    shutil.copytree(glue / "SST-2", glue / "CoLA")
    report = json.loads(jbert(*command, "--tasks=cola", "--learning-rates=0.01", "--json").out)
    assert list(report["scores"]) == ["SST-2", "CoLA"]
    assert json.loads((tmp_path / "sweep" / "results.json").read_text()) == report
    with zipfile.ZipFile(tmp_path / "sweep" / "submission.zip") as archive:
        assert archive.namelist() == ["SST-2.tsv", "CoLA.tsv"]
    assert f"holds a sweep of {encoder}" in refusal(*command, "--model=other", "--tasks=cola")
