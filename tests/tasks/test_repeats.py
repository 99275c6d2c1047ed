"""Repeat detection: its targets, its term of the loss, and the model that a run with it yields."""

import collections

import jax
import numpy as np
import optax
import pytest
import transformers

import jbert
from jbert.config import PretrainConfig
from jbert.loading.sources import load_weights
from jbert.tasks.electra import Electra
from jbert.tasks.mlm import Mlm
from jbert.training.records import read_metrics
from jbert.types import means
from tests.support.helpers import examples_in, refusal, succeeds
from tests.support.models import MODEL, TOKENIZER, packed_rows, random_params, setup_of

TASK = Mlm(PretrainConfig(mask_rate=0.3, repeat_weight=0.5), setup_of(MODEL))


@pytest.fixture(scope="module")
def batch():
    rows = packed_rows()
    ids = np.where(TOKENIZER.is_ordinary[rows.tokens.ids], 10 + rows.tokens.ids % 12, rows.tokens.ids)
    return jax.device_get(jax.jit(TASK.prepare)(rows.with_ids(ids), jax.random.key(0)))


def test_a_target_says_whether_the_shown_token_is_in_its_own_example_twice(batch):
    expected = {}
    for row, _, places in examples_in(batch):
        shown = batch.tokens.ids[row, places].tolist()
        counts = collections.Counter(shown)
        for position, token in enumerate(shown, places.start):
            if position % 4 == 3 and TOKENIZER.is_ordinary[token]:
                expected[row, position] = counts[token] > 1
    found = {
        (row, batch.target_positions["repeat"][row, slot]): batch.targets["repeat"][row, slot]
        for row, slot in zip(*batch.weights["repeat"].nonzero(), strict=True)
    }
    assert found == expected
    assert min(collections.Counter(expected.values())[answer] for answer in (True, False)) >= 10
    assert TOKENIZER.mask_id in batch.tokens.ids[:, 3::4]


def test_the_loss_is_that_of_the_head_on_the_whole_last_layer(batch):
    params = random_params(TASK)
    hidden = TASK.network.encode(params, batch.tokens).hidden[:, 3::4]
    logits = hidden @ params["repeat"]["dense"]["kernel"] + params["repeat"]["dense"]["bias"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets["repeat"])
    expected = np.average(losses, weights=batch.weights["repeat"])
    assert means(jax.jit(TASK.loss)(params, batch, None))["repeat_loss"] == pytest.approx(expected, abs=1e-5)


def test_electra_has_no_such_head():
    task = Electra(PretrainConfig(repeat_weight=0.5, nsp=False), setup_of(MODEL))
    assert (task.generator.head_names, task.network.head_names) == (("mlm",), ("rtd",))
    assert "no use for pretrain.repeat_weight" in refusal(
        "train", "--config=mini/electra", "--config.pretrain.repeat_weight=1"
    )


@pytest.mark.slow
def test_a_run_weighs_the_term_and_yields_a_model_without_the_head(small_flags, tmp_path):
    flags = *small_flags, "--config.pretrain.repeat_weight=0.5", "--config.pretrain.nsp=false"
    assert "and repeat detection" in succeeds("train", *flags, f"--workdir={tmp_path / 'run'}").err
    line = read_metrics(tmp_path / "run")[-1]
    assert line["loss"] == pytest.approx(line["mlm_loss"] + 0.5 * line["repeat_loss"], abs=1e-4)
    model = jbert.load(tmp_path / "run")
    assert model.params.keys() == {"encoder", "mlm"}
    model.export(tmp_path / "export")
    _, loading = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(loading.values())
    assert load_weights(tmp_path / "run").companions.keys() == {"repeat"}  # from which a run with `init` goes on


@pytest.mark.slow
def test_a_run_of_a_user_s_objective_loads_without_its_class_and_without_the_head(corpus_file, tmp_path):
    class Mine(jbert.Objective):
        pass

    config = jbert.load_config("fast_tiny")
    config.model.update(layers=1, hidden=8)
    config.vocab.size = 120
    config.train.update(steps=2, batch_size=4, long_fraction=0, eval_batches=1)
    jbert.fit(config, tmp_path / "run", train=corpus_file, objective=Mine)
    assert "repeat_loss" in read_metrics(tmp_path / "run")[-1]
    assert jbert.load(tmp_path / "run").params.keys() == {"encoder", "mlm"}
