"""Contrastive training: its loss and gradients against sentence-transformers', and what may be a negative."""

import jax
import numpy as np
import pytest
import torch
from sentence_transformers.sentence_transformer import losses

from jbert.config.loading import read_config
from jbert.families import family_of
from jbert.families.naming import Naming
from jbert.runs.run import set_up
from tests.support.embedders import json_lines, publish_embedder, topic_pairs
from tests.support.helpers import prose
from tests.support.models import assert_trees_close, gradients_of, make_trainer, resolved_here

PAIRS = topic_pairs(26)
PROMPTS = {"query": "is a ", "document": "the "}
KINDS = {
    "triplets": [
        {"anchor": a, "positive": b, "negative": c} for (a, b), (_, c) in zip(PAIRS[:13], PAIRS[13:], strict=True)
    ],
    "scored": [{"query": a, "document": b, "score": number % 4} for number, (a, b) in enumerate(PAIRS[:13])],
}


def first_step(tmp_path, rows, **settings):
    """The task, its first weights, and a batch of all the examples."""
    if rows:
        (tmp_path / "rows.jsonl").write_text(json_lines(rows))
    base = {"init": tmp_path / "in", "data.train": tmp_path / "rows.jsonl", "data.eval": tmp_path / "rows.jsonl"}
    base |= {"train.seq_len": 32, "train.micro_batches": 8, "model.dropout": 0, "model.attention_dropout": 0}
    config = read_config("finetune/embed", base | {"data.keep_overlap": True} | settings)
    run = set_up(resolved := resolved_here(config))
    ((stage, read, _),) = run.dataset.stage_data
    params = resolved.start.params(run.config, run.trainer.state_shapes.params, run.task.tokenizer)
    whole, rows = read(stage.rows(0)), np.array([1, 4, 5])
    jax.tree.map(np.testing.assert_array_equal, read(rows), whole.take(rows))  # as one host of several reads them
    return run.task, params, whole


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_the_loss_and_every_gradient_in_any_micro_batches_and_on_a_mesh(tmp_path, kind):
    theirs = publish_embedder(tmp_path / "in", dense=[(12, True, "Tanh")], prompts=PROMPTS, include_prompt=False)
    rows, sizes = KINDS[kind], [12, 5] if kind == "triplets" else [12]
    task, params, batch = first_step(tmp_path, rows, **{"finetune.sizes": sizes})
    inner = losses.CoSENTLoss(theirs) if kind == "scored" else losses.MultipleNegativesRankingLoss(theirs)
    columns = [
        theirs.preprocess([row[name] for row in rows], prompt=PROMPTS["document" if number else "query"])
        for number, name in enumerate(rows[0])
        if name != "score"
    ]
    loss = losses.MatryoshkaLoss(theirs, inner, sizes)(columns, torch.tensor([row.get("score", 0) for row in rows]))
    loss.backward()
    expected = {name: value.grad.numpy() for name, value in theirs[0].model.named_parameters() if "pooler" not in name}
    expected |= {"dense": theirs[2].linear.weight.grad.numpy().T}
    naming = Naming(family_of(task.network.architecture), task.network.architecture)
    for mesh, micro_batches in [((1, 1, 1), 1), ((1, 2, 2), 8)] if kind == "triplets" else [((4, 1, 1), 8)]:
        gradients, stats = gradients_of(make_trainer(task, mesh, micro_batches), params, batch)
        assert stats["loss"].total / stats["loss"].weight == pytest.approx(loss.item(), abs=1e-5)
        found = naming.to_tensors({"encoder": gradients["encoder"]}) | {
            "dense": gradients["embed"]["dense_0"]["kernel"]
        }
        assert_trees_close(found, expected)


@pytest.mark.slow
def test_cached_gradients_have_the_whole_batchs_dropout(tmp_path):
    publish_embedder(tmp_path / "in")
    task, params, batch = first_step(
        tmp_path, KINDS["triplets"], **{"model.dropout": 0.3, "model.attention_dropout": 0.3}
    )
    whole = make_trainer(task, micro_batches=None)
    expected, found = (
        gradients_of(trainer, params, batch, jax.random.key(0))[0] for trainer in (whole, whole.variant(task, 8))
    )
    assert_trees_close(found, expected)


def mean_loss_of_equal_vectors(task, batch):
    """Which is the mean log of how many documents each query has to choose from."""
    outputs = np.ones((*batch.target_positions["embed"].shape, 16), np.float32)
    total, weight = jax.jit(task.joint_loss)(outputs, batch)["embed_loss"]
    return total / weight


def test_a_duplicate_or_a_known_positive_is_never_a_negative(tmp_path):
    publish_embedder(tmp_path / "in")
    examples = [  # each with the number of its candidates, among the seven documents
        ("cat", "dog", [], 5),  # not its other positive, nor the copy of its own
        ("Cat", "river", [], 5),  # not `dog`, which is there twice
        ("garden", "DOG ", ["window"], 6),
        ("window", "market", ["letter", "market"], 6),  # not itself; and its positive was dropped from its negatives
        ("market", "doctor", [], 5),  # neither itself, nor `window`, which it matches
    ]
    task, _, batch = first_step(tmp_path, [{"query": a, "positive": b, "negatives": c} for a, b, c, _ in examples])
    assert mean_loss_of_equal_vectors(task, batch) == pytest.approx(np.log([example[3] for example in examples]).mean())


def test_crops_of_one_passage_are_not_each_others_negatives(tmp_path):
    publish_embedder(tmp_path / "in")
    (text := tmp_path / "text.txt").write_text("\n\n".join(" ".join((sentences * 2)[:5]) for sentences in prose(2)))
    task, _, batch = first_step(tmp_path, None, **{"data.train": text, "data.eval": text, "train.batch_size": 32})
    assert mean_loss_of_equal_vectors(task, batch) == pytest.approx(np.log(17), abs=0.05)  # its own, and the other 16
