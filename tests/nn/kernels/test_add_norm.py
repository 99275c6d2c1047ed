"""The kernel for dropout, add and norm, in Pallas's interpreter; and how a run decides whether to use it."""

import dataclasses
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbert import sharding
from jbert.config import Compute, ModelConfig
from jbert.distributed.hardware import GIB
from jbert.errors import UserError
from jbert.models import bert
from jbert.nn.dropout import dropout
from jbert.nn.kernels import add_norm
from jbert.runs import kernel_choice
from jbert.runs.kernel_choice import KernelChoice, with_checked_norm
from jbert.training.records import read_metrics
from tests.support.helpers import succeeds
from tests.support.models import (
    MODEL,
    assert_trees_close,
    compiler_for,
    make_mesh,
    make_task,
    make_trainer,
    masked_rows,
    packed_rows,
    random_params,
)
from tests.support.workdirs import unfinished_copy

SMALL = ModelConfig(**vars(MODEL) | dict(dropout=0.1))
PLAIN = KernelChoice(["xla"], "xla")


@pytest.mark.parametrize(("shape", "rate", "has_bias"), [((2, 16, 96), 0.1, True), ((3, 5, 7), 0.0, False)], ids=str)
def test_the_output_and_all_gradients_are_flax_s(shape, rate, has_bias):
    draw, key = np.random.default_rng(0), jax.random.key(0)
    residual, branch, direction = 3 + draw.standard_normal((3, *shape), np.float32)
    norm = dict(zip(["scale", "bias"][: 1 + has_bias], draw.standard_normal((2, shape[2]), np.float32), strict=False))
    positions = draw.integers(100, size=shape[:2])

    def plain(residual, branch, norm):
        layer_norm = nn.LayerNorm(1e-5, use_bias=has_bias, use_fast_variance=False)
        return layer_norm.apply({"params": norm}, residual + dropout(branch, rate, key, positions))

    def results(function):
        output, back = jax.vjp(function, residual, branch, norm)
        return output, back(direction)

    actual = jax.jit(lambda: results(lambda *inputs: add_norm.add_and_norm(*inputs, 1e-5, rate, key, positions)))()
    assert_trees_close(actual, jax.jit(lambda: results(plain))(), 5e-5)


@pytest.mark.parametrize(
    ("mesh", "compute"),
    [((2, 1, 2), {}), pytest.param((1, 2, 1), dict(scan=True, remat="attention"), marks=pytest.mark.slow)],
    ids=str,
)
def test_a_model_has_the_same_gradients_with_both_gpu_kernels_and_one_product_for_the_projections(mesh, compute):
    def gradients(mesh, **compute):
        trainer = make_trainer(make_task(dropout=0.1, attention_dropout=0.1, **compute), mesh)
        function = jax.jit(sharding.on_mesh(trainer.mesh, trainer.gradients))
        return jax.device_get(function(random_params(trainer.task), masked_rows(2), jax.random.key(1))[0])

    assert_trees_close(gradients(mesh, attention="pallas_gpu", fused_norm=True, **compute), gradients((1, 1, 1)))


@pytest.mark.parametrize(
    ("seconds", "error", "earlier", "is_fused", "words"),
    [
        (0.001, 0, None, True, "a layer takes 1 ms with the kernel, and 2 ms without"),
        (0.003, 0, None, False, "left to XLA; a layer takes 3 ms"),
        (0.001, np.nan, None, False, "Going without the norms' kernel at length 64, as it differs"),
        (0.003, 0, True, True, "one kernel"),
        (0.001, 0, False, False, "kept from the earlier steps"),
    ],
)
def test_the_kernel_is_used_only_where_it_agrees_and_wins(
    monkeypatch, caplog, seconds, error, earlier, is_fused, words
):
    monkeypatch.setattr(kernel_choice, "FUSES_NORMS", ("cpu",))
    monkeypatch.setattr(kernel_choice, "norm_error", lambda *_: error)
    monkeypatch.setattr(
        kernel_choice, "layer_seconds", lambda _, compute, *__: seconds if compute.fused_norm else 0.002
    )
    choice = with_checked_norm(PLAIN, SMALL, make_mesh((1, 1, 1)), 2, 64, earlier)
    assert choice.fused_norm == is_fused
    assert words in choice.norm_account + caplog.text


def test_the_start_up_check_passes_in_bfloat16_and_catches_a_kernel_without_dropout(monkeypatch):
    model, mesh = dataclasses.replace(SMALL, fused_norm=True, precision="bfloat16"), make_mesh((2, 1, 1))
    assert with_checked_norm(PLAIN, model, mesh, 2, 16).fused_norm
    monkeypatch.setattr(add_norm, "_drop", lambda _, values, *__: values)
    with pytest.raises(UserError, match=r"differs from the plain path.*Set model\.fused_norm=false"):
        with_checked_norm(PLAIN, model, mesh, 2, 16)


def test_only_post_norm_models_on_gpus_try_the_kernel_and_others_that_ask_for_it_are_refused():
    assert [kernel_choice.wants_fused_norm(SMALL, platform) for platform in ("gpu", "tpu", "cpu")] == [
        True,
        False,
        False,
    ]
    assert not kernel_choice.wants_fused_norm(dataclasses.replace(SMALL, norm_first=True), "gpu")
    with pytest.raises(UserError, match="LayerNorm after each residual sum"):
        kernel_choice.wants_fused_norm(dataclasses.replace(SMALL, norm_first=True, fused_norm=True), "gpu")


def test_a_kernel_that_fails_in_the_step_costs_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(bert, "add_and_norm", lambda *_: jnp.no_such_operation)
    settings = {"model.layers": 1, "model.hidden": 16, "train.batch_size": 64, "train.seq_len": 48}
    compiler, (stage,) = compiler_for("tiny", settings, GIB)
    compiler.kernels = {stage: PLAIN._replace(fused_norm=True)}
    assert compiler.compile_stage(stage, packed_rows(1)).plan.compute == Compute()
    assert "Going without the norms' kernel" in caplog.text


@pytest.mark.slow
def test_a_run_goes_on_with_the_kernel_as_it_would_without_and_records_it(small_flags, finished_run, tmp_path):
    workdir = unfinished_copy(finished_run[0], tmp_path / "run")
    outcome = succeeds("train", *small_flags, f"--workdir={workdir}", "--config.model.fused_norm=true")
    assert "one kernel with dropout and the sum; within" in outcome.err
    actual, expected = (read_metrics(folder)[-1]["eval/mlm_loss"] for folder in (workdir, finished_run[0]))
    assert actual == pytest.approx(expected, abs=1e-4)
    assert json.loads((workdir / "run.json").read_text())["attention"]["fused_norms"] == [
        64
    ]  # the steps that were left
