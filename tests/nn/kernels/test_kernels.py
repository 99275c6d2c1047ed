import dataclasses

import jax
import numpy as np
import pytest

from jbert import sharding
from jbert.config import Compute, ModelConfig
from jbert.errors import UserError
from jbert.nn.dropout import row_seeds
from jbert.nn.kernels import flash, splash
from jbert.nn.masks import Projections
from jbert.runs import kernel_choice, kernel_trials
from tests.support.models import (
    MODEL,
    assert_trees_close,
    gradients_of,
    live_primitives,
    make_mesh,
    make_task,
    make_trainer,
    masked_rows,
    random_params,
    unpack,
)

SMALL = ModelConfig(**vars(MODEL) | dict(layers=1, max_positions=128))
READY = ModelConfig(attention_dropout=0, precision="bfloat16")


def test_splash_gives_plain_attention_s_loss_and_gradients_on_packed_rows():
    plain, fused = (make_task(layers=1, max_positions=128, attention=name) for name in ("xla", "splash"))
    batch, params = masked_rows(rows=2, seq_len=128), random_params(plain)
    assert batch.tokens.segment_ids.max() > 3
    actual, stats = gradients_of(make_trainer(fused), params, batch)
    expected, expected_stats = gradients_of(make_trainer(plain), params, unpack(batch))
    assert_trees_close((actual, stats["loss"]), (expected, expected_stats["loss"]))


@pytest.mark.parametrize("window", [0, 64])
def test_splash_lowers_to_tpu_kernels_without_the_tpu_compiler(monkeypatch, window):
    monkeypatch.setattr(sharding, "compiles_for_cpu", lambda: False)
    heads, segment_ids = np.zeros((2, 256, 2, 64), np.float32), np.ones((2, 256), np.int32)
    gradient = jax.grad(
        lambda *qkv: splash._attend(Projections(*qkv), segment_ids, window, False).sum(), argnums=(0, 1, 2)
    )
    lowered = jax.jit(gradient).trace(heads, heads, heads).lower(lowering_platforms=("tpu",))
    assert lowered.as_text().count("@tpu_custom_call") == 2  # forward and backward


def test_the_start_up_check_passes_splash_on_a_mesh_and_catches_a_kernel_that_leaks(monkeypatch, caplog):
    mesh, model = make_mesh((2, 1, 2)), dataclasses.replace(SMALL, attention="splash")
    ranked, account, *_ = kernel_choice.checked_kernel(model, mesh, 4, 128)
    assert ranked == ["splash"]
    assert float(account.partition("within ")[2].split()[0]) < 1e-5

    monkeypatch.setattr(splash, "_attend", lambda inputs, *_, **__: jax.nn.dot_product_attention(*inputs))
    with pytest.raises(UserError, match="splash differs from plain attention"):
        kernel_choice.checked_kernel(model, mesh, 4, 128)
    monkeypatch.setitem(kernel_choice.FUSED, "cpu", ["splash"])
    assert kernel_choice.checked_kernel(SMALL, mesh, 4, 128).ranked == ["xla"]
    assert "Going without splash attention at length 128, as it differs" in caplog.text


def test_the_start_up_check_catches_another_dropout_mask_in_bfloat16(monkeypatch):
    model = dataclasses.replace(SMALL, attention="pallas_gpu", attention_dropout=0.1, precision="bfloat16")
    assert "with dropout" in kernel_choice.checked_kernel(model, make_mesh((1, 1, 1)), 2, 128).account
    monkeypatch.setattr(flash, "row_seeds", lambda *arguments: row_seeds(*arguments)[::-1])  # the seeds, swapped
    with pytest.raises(UserError, match="pallas_gpu differs from plain attention"):
        kernel_choice.checked_kernel(model, make_mesh((1, 1, 1)), 2, 128)


@pytest.mark.parametrize(
    ("errors", "earlier", "ranked", "words"),
    [
        ({}, None, ["pallas_tpu", "xla", "pallas_gpu"], "of pallas_tpu 1 ms, xla 2 ms, pallas_gpu 3 ms; within 0"),
        ({"pallas_tpu": np.nan}, None, ["xla", "pallas_gpu"], "pallas_tpu attention at length 128, as it differs"),
        ({"pallas_tpu": "no such op"}, None, ["xla", "pallas_gpu"], "as it failed to run"),
        ({}, "pallas_gpu", ["pallas_gpu", "xla"], "kept from the earlier steps"),
        ({}, "xla", ["xla"], "kept from the earlier steps"),
        ({"pallas_gpu": 1.0}, "pallas_gpu", ["pallas_tpu", "xla"], "Going without pallas_gpu"),
    ],
)
def test_the_fastest_kernel_that_passes_is_chosen_unless_the_run_has_one(
    monkeypatch, caplog, errors, earlier, ranked, words
):
    seconds = {"pallas_tpu": 0.001, "xla": 0.002, "pallas_gpu": 0.003}
    monkeypatch.setitem(kernel_choice.FUSED, "cpu", ["pallas_gpu", "pallas_tpu"])
    monkeypatch.setattr(
        kernel_choice, "attention_error", lambda _, compute, *__: float(errors.get(compute.attention, 0))
    )
    monkeypatch.setattr(kernel_choice, "layer_seconds", lambda _, compute, *__: seconds[compute.attention])
    choice = kernel_choice.checked_kernel(SMALL, make_mesh((1, 1, 1)), 2, 128, earlier)
    assert choice.ranked == ranked
    assert words in choice.account + caplog.text


def test_the_timing_grows_with_the_work():
    model, mesh = dataclasses.replace(SMALL, attention="xla", attention_dropout=0.1), make_mesh((2, 1, 1))
    assert (
        0
        < 4 * kernel_trials.layer_seconds(model, Compute(), mesh, 2, 16)
        < kernel_trials.layer_seconds(model, Compute(), mesh, 2, 256)
    )


@pytest.mark.parametrize("kernel", ["pallas_gpu", "cudnn"])
def test_remat_does_not_run_a_kernel_s_forward_pass_again(monkeypatch, kernel):
    """This pins the private name of cuDNN's primitive. Tracing it needs only the version checks out of the way."""
    from jax._src.cudnn import fused_attention_stablehlo as private

    monkeypatch.setattr(private, "check_cudnn_version", lambda: 91_000)
    monkeypatch.setattr(private, "check_is_flash_attention", lambda *_, **__: None)
    monkeypatch.setattr(private, "check_compute_capability", lambda _: True)

    def calls(remat):
        task = make_task(layers=1, hidden=32, attention=kernel, precision="bfloat16", remat=remat)
        traced = jax.make_jaxpr(make_trainer(task).gradients)(random_params(task), masked_rows(2), None)
        names = live_primitives(traced.jaxpr)
        return sum(name == "pallas_call" or name.startswith("dot_product_attention") for name in names)

    assert [calls(remat) for remat in ("off", "attention", "full")] == [2, 2, 3]


def test_the_mask_that_cudnn_gets_is_right_for_packed_rows(monkeypatch):
    """With JAX's reference implementation in cuDNN's place, behind the same call."""
    call, asked = jax.nn.dot_product_attention, []

    def reference(*arrays, mask, implementation):
        asked.append(implementation)
        return call(*arrays, mask=mask, implementation="xla")

    monkeypatch.setattr(jax.nn, "dot_product_attention", reference)
    error = kernel_trials.attention_error(SMALL, Compute("bfloat16", "cudnn"), make_mesh((1, 2, 2)), 64)
    assert asked == ["cudnn"]
    assert np.isfinite(error)
    assert error < kernel_trials.TOLERANCE["bfloat16"] / 2


@pytest.mark.parametrize(
    ("platform", "changes", "length", "ranked", "reason"),
    [
        ("cpu", {}, 128, ["xla"], "xla"),
        ("tpu", {}, 128, ["splash", "pallas_tpu", "xla"], "splash"),
        ("gpu", {}, 96, ["cudnn", "pallas_gpu", "xla"], "cudnn"),
        ("tpu", {"attention_dropout": 0.1}, 128, ["pallas_tpu", "xla"], "pallas_tpu"),
        ("gpu", {"attention_dropout": 0.1}, 128, ["pallas_gpu", "xla"], "pallas_gpu"),
        ("tpu", {}, 96, ["pallas_tpu", "xla"], "pallas_tpu"),
        ("gpu", {"precision": "float32"}, 128, ["pallas_gpu", "xla"], "pallas_gpu"),
        ("tpu", {"attention_dropout": 0.1}, 8192, ["xla"], "splash has no attention dropout"),
        ("tpu", {}, 8200, ["xla"], "multiples of 128, not 8200, and pallas_tpu cannot hold rows of 8,200"),
        ("gpu", {"attention_dropout": 0.1, "heads": 3}, 128, ["xla"], "cudnn has no attention dropout"),
        ("gpu", {"global_tokens": True}, 128, ["xla"], "pallas_gpu has no global tokens"),
    ],
)
def test_the_kernel_gives_way_to_the_recipe_and_says_why(platform, changes, length, ranked, reason):
    choice = kernel_choice.choose_kernel(dataclasses.replace(READY, **changes), platform, length)
    assert choice.ranked == ranked
    assert reason in choice.account


def test_a_kernel_that_is_asked_for_and_cannot_serve_is_refused():
    with pytest.raises(UserError, match=r"model\.attention_dropout=0"):
        kernel_choice.choose_kernel(ModelConfig(attention="splash"), "tpu", 128)
    with pytest.raises(UserError, match="needs an NVIDIA GPU"):
        kernel_choice.choose_kernel(dataclasses.replace(READY, attention="cudnn"), "cpu", 128)
    with pytest.raises(UserError, match="bfloat16"):
        kernel_choice.choose_kernel(dataclasses.replace(READY, attention="cudnn", precision="float32"), "gpu", 128)
    with pytest.raises(UserError, match="pallas_tpu needs a TPU"):
        kernel_choice.choose_kernel(ModelConfig(attention="pallas_tpu"), "gpu", 128)
