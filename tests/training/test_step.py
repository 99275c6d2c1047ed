import re

import jax
import numpy as np
import pytest

from jbert.config import MeshConfig, ModelConfig
from jbert.distributed import memory
from jbert.distributed.mesh import make_mesh
from jbert.errors import UserError
from jbert.types import means
from tests.support.models import (
    assert_trees_close,
    compiler_for,
    equations,
    gradients_of,
    make_task,
    make_trainer,
    masked_rows,
    packed_rows,
    random_params,
)


@pytest.fixture(scope="module")
def lopsided():
    """Rows with 1 and 19 targets in turn, and the gradient of all eight at once."""
    batch = masked_rows()
    positions = np.tile(np.arange(1, 20, dtype=np.int32), (8, 1))
    weights = np.ones(positions.shape, np.float32)
    weights[::2, 1:] = 0
    batch.target_positions["mlm"], batch.targets["mlm"], batch.weights["mlm"] = positions, positions + 5, weights
    return batch, gradients_of(make_trainer(), random_params(make_task()), batch)


@pytest.mark.parametrize(
    ("mesh", "micro_batches"), [((1, 1, 1), 8), ((1, 1, 1), 4), ((4, 1, 1), 1), ((1, 2, 2), 2)], ids=str
)
def test_the_gradient_does_not_depend_on_how_the_batch_is_divided(lopsided, mesh, micro_batches):
    batch, (expected, expected_stats) = lopsided
    trainer = make_trainer(mesh=mesh, micro_batches=micro_batches)
    shardings = jax.tree.map(lambda shape: shape.sharding, trainer.state_shapes.params)
    gradients, stats = gradients_of(trainer, jax.device_put(random_params(trainer.task), shardings), batch)
    assert_trees_close(gradients, expected)
    assert means(stats) == pytest.approx(means(expected_stats), abs=1e-5)


@pytest.fixture(scope="module")
def trainer():
    return make_trainer(make_task(layers=1), mesh=(1, 4, 1))


def test_the_state_is_created_sharded_and_the_step_donates_it(trainer):
    state = trainer.init()
    matrices = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim == 2]
    assert len(matrices) > 30
    assert all(leaf.addressable_shards[0].data.size == leaf.size // 4 for leaf in matrices)
    trainer.step(state, packed_rows())
    assert all(leaf.is_deleted() for leaf in matrices)


def test_a_non_finite_gradient_is_skipped_and_counted(trainer):
    batch, poisoned = packed_rows(), packed_rows()
    poisoned.weights["nsp"][0, 0] = np.nan
    state, _ = trainer.step(trainer.init(), batch)
    before = jax.tree.map(np.array, state)
    for _ in range(2):
        state, output = trainer.step(state, poisoned)
    assert (state.step, state.skipped, state.skipped_in_a_row) == (3, 2, 2)
    assert "loss" not in means(output.stats)
    assert_trees_close((state.params, state.optimizer), (before.params, before.optimizer), tolerance=0)
    state, _ = trainer.step(state, batch)
    assert (state.skipped, state.skipped_in_a_row) == (2, 0)
    assert not np.array_equal(state.params["mlm"]["bias"], before.params["mlm"]["bias"])


def test_no_collective_hides_in_a_loop_where_it_could_cross_another(trainer):
    text = trainer.compile(packed_rows(), 8).as_text()
    assert re.search(r" all-reduce\(", text)
    assert not re.search(r" all-reduce\(.*/while/", text)


def test_every_step_has_keys_of_its_own(trainer):
    keys = {tuple(jax.random.key_data(key).tolist()) for step in range(3) for key in trainer.keys(step)}
    assert len(keys) == 6


def test_the_mesh_takes_every_device():
    assert tuple(make_mesh(MeshConfig()).shape.values()) == (4, 1, 1)
    assert tuple(make_mesh(MeshConfig(fsdp=2)).shape.values()) == (2, 2, 1)
    assert tuple(make_mesh(MeshConfig(data=1, tensor=2)).shape.values()) == (1, 2, 2)


def test_accelerators_default_to_bfloat16():
    assert [ModelConfig().precision_on(platform) for platform in ("cpu", "tpu", "gpu")] == [
        "float32",
        "bfloat16",
        "bfloat16",
    ]
    assert ModelConfig(precision="float32").precision_on("gpu") == "float32"


@pytest.mark.slow
def test_remat_alone_saves_memory_on_a_cpu():
    def bytes_needed(settings):
        shape = {"model.layers": 6, "model.hidden": 24, "train.seq_len": 48}
        compiler, (stage,) = compiler_for("tiny", shape | settings, 2**30)
        return memory.bytes_needed(compiler.compile_stage(stage, packed_rows(rows=1)).compiled)

    assert bytes_needed({"model.remat": "full"}) < 0.6 * bytes_needed({})


def test_no_two_devices_hold_the_same_part_of_a_matrix_or_of_its_moments():
    for mesh in [(4, 1, 1), (2, 2, 1)]:
        matrices = [leaf for leaf in jax.tree.leaves(make_trainer(mesh=mesh).state_shapes) if leaf.ndim == 2]
        assert all(np.prod(leaf.sharding.shard_shape(leaf.shape)) == leaf.size // 4 for leaf in matrices)


def test_a_failed_allocation_becomes_advice():
    with pytest.raises(UserError, match=r"ran out of memory.*train\.micro_batches"), memory.advice_on_exhaustion():
        jax.numpy.zeros((2**30, 2**28)).block_until_ready()


@pytest.mark.parametrize("optimizer", ["lamb", pytest.param("muon", marks=pytest.mark.slow)])
def test_joined_vectors_change_neither_the_update_nor_what_a_checkpoint_holds(optimizer):
    def two_steps(joins_vectors):
        trainer = make_trainer(make_task(layers=1), optimizer=optimizer, joins_vectors=joins_vectors)
        state = trainer.vectors.join(trainer.init(random_params(trainer.task)))
        vectors = sum(leaf.ndim == 1 for leaf in jax.tree.leaves(state.params))
        for _ in range(2):
            state, _ = trainer.step(state, packed_rows())
        assert jax.tree.structure(trainer.vectors.split(state)) == jax.tree.structure(trainer.state_shapes)
        return vectors, trainer.vectors.split(state)

    (one, found), (many, expected) = two_steps(True), two_steps(False)
    assert (one, many) == (1, 18)
    assert_trees_close(found, expected)


def test_in_bfloat16_the_vocabulary_is_padded_inside_the_step_alone():
    task = make_task(layers=1, precision="bfloat16")
    params, batch = random_params(task), masked_rows(2)
    traced = jax.make_jaxpr(task.logits)(params, batch)
    products = [
        equation.outvars[0].aval.shape[-1]
        for equation in equations(traced.jaxpr)
        if equation.primitive.name == "dot_general"
    ]
    assert (128 in products, 100 in products) == (True, False)
    assert len(params["mlm"]["bias"]) == len(params["encoder"]["embeddings"]["tokens"]["embedding"]) == 100
    assert jax.eval_shape(task.logits, params, batch)["mlm"].shape[-1] == 100
