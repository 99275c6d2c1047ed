import json

import jax
import numpy as np
import pytest
import transformers

import jbert as api
from jbert.config.loading import read_config
from jbert.runs.run import set_up
from jbert.training.records import read_metrics
from tests.support.experiments import HELD_OUT, TAGGED, TRAIN, short_config, stop_at, task_from_the_manual
from tests.support.helpers import flags, refusal, succeeds, write_files
from tests.support.models import assert_trees_close, gradients_of, resolved_here
from tests.support.workdirs import assert_same_run


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    tables = {"topic.jsonl": TRAIN, "ner.jsonl": TAGGED}
    return write_files(
        tmp_path_factory.mktemp("tasks"), {n: "\n".join(map(json.dumps, rows)) for n, rows in tables.items()}
    )


def two_tasks(files):
    tasks = {"tasks.ner.task": "tag", "tasks.ner.data.train": files / "ner.jsonl", "tasks.ner.batch_size": 19}
    return tasks | {"tasks.topic.task": "classify", "tasks.topic.data.train": files / "topic.jsonl"}


def second_steps_gradients(name, settings):
    config = read_config(f"finetune/{name}", {"train.seq_len": 32, "train.batch_size": 8, "train.steps": 4} | settings)
    run = set_up(resolved := resolved_here(config))
    (stage,), trainer = run.dataset.stage_data, run.trainer
    params = trainer.init(resolved.start.params(run.config, trainer.state_shapes.params, run.task.tokenizer)).params
    batch = jax.device_get(run.task.prepare(stage.rows(stage.stage.rows(1)), jax.random.key(0)))
    return gradients_of(trainer, params, batch, jax.random.key(1))[0]


@pytest.mark.slow
def test_beside_a_task_of_no_weight_a_task_has_its_own_gradients(files, encoder):
    alone = second_steps_gradients("classify", {"init": encoder, "data.train": files / "topic.jsonl"})
    both = second_steps_gradients("multitask", {"init": encoder, "tasks.ner.weight": 0} | two_tasks(files))
    assert_trees_close({"encoder": both["encoder"], **both["heads"]["topic"]}, alone)
    assert np.abs(alone["encoder"]["layers"]["0"]["expand"]["kernel"]).max() > 1e-3
    assert not np.any(both["heads"]["ner"]["tag"]["dense"]["kernel"])


@pytest.mark.slow
def test_tasks_in_memory_are_each_scored_and_exported_and_resume(encoder, corpus_file, tmp_path):
    config, run, ordinal = short_config("multitask"), tmp_path / "run", task_from_the_manual()
    config.train.micro_batches = 2
    config.tasks = dict(ner=dict(task="tag", weight=3), stars=dict(task="ordinal"), topic=dict(task="classify"))
    config.tasks.text = dict(task="mlm", weight=0.5, seq_len=48)
    rows = dict(ner=TAGGED, stars=TRAIN, topic=TRAIN, text=corpus_file.read_text().split("\n\n"))
    given = dict(train=rows, eval={"topic": HELD_OUT}, init=encoder, task=ordinal)
    assert api.fit(config, run, **given).labels[0] == "B-ANIMAL"
    last = read_metrics(run)[-1]
    terms = 3 * last["ner/tag_loss"] + last["stars/ordinal_loss"] + last["topic/classify_loss"]
    assert last["loss"] == pytest.approx(terms + 0.5 * last["text/mlm_loss"], rel=1e-5)
    metrics = 3 * last["eval/ner/f1"] + last["eval/stars/closeness"] + last["eval/topic/accuracy"]
    assert last["eval/mean"] == pytest.approx(metrics / 5)
    assert "eval/text/mlm_loss" in last

    api.fit(config, tmp_path / "again", **given, callbacks=[stop_at(3)])
    api.fit(config, tmp_path / "again", **given)
    assert_same_run(tmp_path / "again", run, step=6)

    found = api.load(f"{run}@6@topic").predict([row["text"] for row in HELD_OUT])
    assert (
        np.mean([a["label"] == b["label"] for a, b in zip(found, HELD_OUT, strict=True)]) == last["eval/topic/accuracy"]
    )
    assert "stars" in api.load(run, part="stars", task=ordinal).predict("The cat.")
    for name, kind in {"ner": "TokenClassification", "topic": "SequenceClassification", "text": "MaskedLM"}.items():
        assert "In Transformers" in succeeds("export", f"--model={run}@{name}", f"--output={tmp_path / name}").err
        assert transformers.AutoConfig.from_pretrained(tmp_path / name).architectures == [f"BertFor{kind}"]
    card = (tmp_path / "ner" / "README.md").read_text()
    assert "| f1 |" in card
    assert "closeness" not in card


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks.ner.task": "embed"}, "cannot train beside other tasks"),
        ({"tasks.ner.wieght": 2}, "Did you mean tasks.ner.weight?"),
        ({"tasks.more.task": "tag"}, "Set tasks.more.data.train"),
        ({"data.text_field": "title"}, "Set tasks.NAME.data.text_field"),
        ({"tasks.ner.finetune.epochs": 2}, "All tasks share one finetune.epochs"),
        ({"tasks.ner.pretrain.mask_rate": 0.3}, "has no use for tasks.ner.pretrain.mask_rate"),
        ({"tasks.ner.weight": 0, "tasks.topic.weight": 0}, "Every task has the weight 0"),
        ({"finetune.metric": "f1"}, "Choose from: mean, ner/f1, topic/accuracy"),
        ({"finetune.task": "tag"}, "Only --config=finetune/multitask"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused(files, encoder, tmp_path, settings, message):
    settings = {"init": encoder, "train.seq_len": 32} | two_tasks(files) | settings
    assert message in refusal("train", "--config=finetune/multitask", f"--workdir={tmp_path}", *flags(settings))
