"""jbert's own kernels: in Pallas's interpreter against plain attention, and lowered for the chips."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbert import sharding
from jbert.config import Compute
from jbert.nn.attention import attend
from jbert.nn.kernels import flash, pallas_tpu
from jbert.nn.masks import Mask, Projections
from tests.support.models import (
    assert_trees_close,
    equations,
    live_primitives,
    make_mesh,
    make_task,
    make_trainer,
    packed_rows,
)

KERNELS = ["pallas_gpu", "pallas_tpu"]


def packed(rows, length, example_length=90):
    """Segment ids, with one row that is a single example and others that end in padding."""
    segments = 1 + np.cumsum(np.random.default_rng(0).random((rows, length)) < 1 / example_length, axis=1)
    segments[:, -9:], segments[0] = 0, 1
    return segments.astype(np.int32)


def context_and_gradients(kernel, shape, mask, window=0, mesh=(1, 1, 1), rate=0.1, dtype=np.float32):
    compute, mask = Compute(np.dtype(dtype).name, kernel), mask.with_window(window)
    *inputs, direction = np.random.default_rng(1).standard_normal((4, *shape), np.float32).astype(dtype)

    def function(inputs, mask):
        context, back = jax.vjp(
            lambda parts: attend(compute, parts, mask, rate, jax.random.key(2)).astype(dtype), inputs
        )
        return context, *back(direction)

    mesh = make_mesh(mesh)
    jitted = jax.jit(sharding.on_mesh(mesh, function), out_shardings=sharding.replicated(mesh))
    return jitted, Projections(*inputs), mask


def run(*arguments, **options):
    function, *inputs = context_and_gradients(*arguments, **options)
    return jax.tree.map(lambda array: np.asarray(array, np.float32), function(*inputs))


@pytest.mark.parametrize(
    ("shape", "window", "causal", "mesh"),
    [
        ((2, 128, 4, 64), 0, False, (1, 1, 1)),
        ((4, 512, 4, 64), 128, False, (2, 1, 2)),
        ((2, 200, 3, 12), 140, True, (1, 1, 1)),  # padded both ways, with a window too wide for plain blocks
        *(
            pytest.param((2, length, 2, 64), window, causal, mesh, marks=pytest.mark.slow)
            for length, mesh in [(384, (1, 2, 2)), (2048, (1, 1, 1))]
            for window, causal in [(0, False), (0, True), (100, True)]
        ),
        pytest.param((2, 2048, 2, 128), 600, False, (2, 1, 2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_outputs_and_gradients_are_plain_attention_s_with_dropout(shape, window, causal, mesh):
    mask = Mask(packed(*shape[:2]), causal=causal)
    expected = run("xla", shape, mask, window)
    for kernel in KERNELS:
        assert_trees_close(run(kernel, shape, mask, window, mesh), expected)


@pytest.mark.parametrize("window", [0, 20])
def test_every_kernel_is_causal_as_jax_s_reference_is(window):
    shape, segments = (2, 128, 2, 32), packed(2, 128)
    for kernel in ["xla", "splash", *KERNELS]:
        function, inputs, mask = context_and_gradients(kernel, shape, Mask(segments, causal=True), window, rate=0)
        expected = jax.nn.dot_product_attention(
            *inputs,
            mask=segments[:, None, :, None] == segments[:, None, None, :],
            is_causal=True,
            local_window_size=window // 2 or None,
        )
        assert_trees_close(function(inputs, mask)[0], expected)


@pytest.mark.parametrize(("window", "causal"), [(0, False), (0, True), (32, False), (34, True), (130, False)])
def test_exactly_the_empty_tiles_are_skipped(window, causal):
    segments, block = packed(6, 512, example_length=60), 16
    spans = flash.block_spans(flash.Options(block, 1, 0, window, causal, True), jnp.asarray(segments))
    allowed = np.asarray(Mask(segments, causal=causal, window=window).dense())
    needed = allowed.reshape(6, -1, block, 512 // block, block).any(axis=(2, 4))
    assert needed.mean() < 0.5
    numbers = np.arange(512 // block)
    for span, expected in zip(spans, [needed, needed.swapaxes(1, 2)], strict=True):
        np.testing.assert_array_equal((span[..., :1] <= numbers) & (numbers < span[..., 1:]), expected)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_skipped_tile_is_never_read(kernel):
    mask = Mask(np.repeat(np.int32([[1, 2]]), 256, axis=1))
    function, inputs, _ = context_and_gradients(kernel, (1, 512, 2, 64), mask)
    inputs.value[:, 256:] = np.nan  # which a weight of 0 would still spread
    assert all(np.isfinite(result[:, :256]).all() for result in jax.tree.leaves(function(inputs, mask)))


@pytest.mark.parametrize("kernel", KERNELS)
def test_examples_need_not_be_in_order_or_in_one_piece(kernel):
    mask = Mask(np.repeat(np.int32([[3, 0, 1, 1, 1, 2, 3, 0]]), 48, axis=1))
    assert_trees_close(run(kernel, (1, 384, 2, 64), mask), run("xla", (1, 384, 2, 64), mask))


@pytest.mark.parametrize("kernel", ["xla", "pallas_gpu"])
def test_keys_may_be_other_tokens_than_the_queries(kernel):
    draw = np.random.default_rng(0)
    query, key, value = (draw.standard_normal((1, length, 2, 16), np.float32) for length in (4, 6, 6))
    mask = Mask(np.int32([[1, 1, 2, 2]]), key_segment_ids=np.int32([[1, 2, 2, 2, 0, 0]]))
    actual = attend(Compute(attention=kernel), Projections(query, key, value), mask, 0, None)
    assert_trees_close(actual[:, :2], np.repeat(value[:, :1], 2, axis=1))
    assert_trees_close(actual[:, 2:], jax.nn.dot_product_attention(query[:, 2:], key[:, 1:4], value[:, 1:4]))


def traced_for_a_chip(monkeypatch, kernel, length, dtype):
    monkeypatch.setattr(sharding, "compiles_for_cpu", lambda: False)
    mask, compute = Mask(packed(2, length), causal=True, window=128), Compute(attention=kernel)
    gradient = jax.grad(lambda inputs: attend(compute, inputs, mask, 0.1, jax.random.key(0)).astype(np.float32).sum())
    return jax.jit(gradient).trace(Projections(*[jax.ShapeDtypeStruct((2, length, 16, 64), dtype)] * 3))


@pytest.mark.parametrize(("length", "dtype"), [(128, jnp.bfloat16), (512, jnp.bfloat16), (2048, jnp.float32)])
def test_the_tpu_kernel_lowers_and_its_buffers_are_within_the_count_of_vmem(monkeypatch, length, dtype):
    traced = traced_for_a_chip(monkeypatch, "pallas_tpu", length, dtype)
    assert traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call") == 2  # forward and backward

    def tiled_bytes(ref):
        *leading, rows, lanes = ref.aval.shape
        return np.prod(leading) * max(rows, 8) * max(lanes, 128) * ref.aval.dtype.itemsize

    _, backward = (eqn.params["jaxpr"] for eqn in equations(traced.jaxpr.jaxpr) if eqn.primitive.name == "pallas_call")
    _, _, *double_buffered, key_sum, value_sum = backward.invars
    buffers = 2 * sum(map(tiled_bytes, double_buffered)) + tiled_bytes(key_sum) + tiled_bytes(value_sum)
    tiles = 8 * min(length, 256) ** 2 * 4
    assert buffers + tiles == pallas_tpu.vmem_bytes(length, jnp.dtype(dtype)) < pallas_tpu.VMEM_BYTES


def test_the_whole_step_lowers_for_tpus_on_a_mesh(monkeypatch):
    monkeypatch.setattr(sharding, "compiles_for_cpu", lambda: False)
    compute = dict(precision="bfloat16", attention="pallas_tpu", scan=True, remat="attention")
    task = make_task(hidden=256, heads=4, max_positions=128, attention_dropout=0.1, dropout=0.1, **compute)
    trainer = make_trainer(task, mesh=(2, 1, 2))
    traced = trainer.step.trace(trainer.state_shapes, packed_rows(4, 128))
    calls = [equation for equation in equations(traced.jaxpr.jaxpr) if equation.primitive.name == "pallas_call"]
    assert traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call") == len(calls)
    assert live_primitives(traced.jaxpr.jaxpr).count("pallas_call") == 2  # forward and backward
