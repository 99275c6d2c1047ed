import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from flax.traverse_util import flatten_dict

from jbert.config import Compute
from jbert.config.loading import read_config
from jbert.models.encoder import Encoder
from jbert.nn.dropout import dropout
from jbert.tasks.mlm import Mlm
from tests.support.helpers import numbered_tokenizer
from tests.support.models import (
    MODEL,
    TOKENIZER,
    assert_trees_close,
    equations,
    make_task,
    make_trainer,
    masked_rows,
    packed_rows,
    random_params,
    setup_of,
)


@pytest.mark.parametrize(("name", "count"), [("base", 109_482_240), ("large", 335_141_888)])
def test_published_parameter_counts(name, count):
    config = read_config(name, {})
    task = Mlm(config.pretrain, setup_of(config.model.architecture, numbered_tokenizer(30_522)))
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["encoder"])) == count


def test_fast_tiny_is_no_larger_than_tiny_plus_a_twentieth():
    def size(name):
        config = read_config(name, {})
        task = Mlm(config.pretrain, setup_of(config.model.architecture, numbered_tokenizer(config.vocab.size)))
        return sum(leaf.size for leaf in jax.tree.leaves(task.network.shapes()))

    assert size("fast_tiny") <= 1.05 * size("tiny")


def test_weights_start_from_a_normal_cut_at_two_sigma():
    params = flatten_dict(jax.device_get(jax.jit(make_task(hidden=64).init)(jax.random.key(0))), sep="/")
    weights = np.concatenate([value.ravel() for value in params.values() if value.ndim == 2])
    assert scipy.stats.kstest(weights, scipy.stats.truncnorm(-2, 2, scale=0.02).cdf).pvalue > 0.01
    assert all((value == name.endswith("scale")).all() for name, value in params.items() if value.ndim == 1)
    assert not np.array_equal(*(params[f"encoder/layers/{index}/expand/kernel"] for index in range(2)))


def test_changing_one_packed_example_leaves_its_neighbours_alone():
    batch, params = packed_rows(), {"params": random_params(make_task())["encoder"]}
    encode = jax.jit(
        lambda batch: Encoder(MODEL, Compute(), TOKENIZER.size).apply(params, batch.tokens, all_layers=True)
    )
    second = batch.tokens.segment_ids == 2
    before, after = jax.device_get([encode(batch), encode(batch.with_ids(np.where(second, 9, batch.tokens.ids)))])
    assert before.layers.shape == (3, *before.hidden.shape)
    np.testing.assert_array_equal(before.layers[-1], before.hidden)
    np.testing.assert_array_equal(before.layers[:, ~second], after.layers[:, ~second])
    assert np.abs(before.hidden[second] - after.hidden[second]).mean() > 0.01


def test_scanned_and_unrolled_layers_share_parameters_and_dropout():
    batch, key = masked_rows(), jax.random.key(1)
    unrolled, scanned = (make_task(dropout=0.1, attention_dropout=0.1, scan=scan) for scan in (False, True))
    params = random_params(unrolled)
    dropped = jax.jit(unrolled.logits)(params, batch, key)
    assert_trees_close(dropped, jax.jit(scanned.logits)(params, batch, key))
    assert np.abs(dropped["mlm"] - jax.jit(unrolled.logits)(params, batch)["mlm"]).mean() > 0.01


def test_the_last_layer_at_the_targets_only_gives_the_same_logits_for_less_work():
    batch, key, network = masked_rows(), jax.random.key(1), make_task(dropout=0.1, attention_dropout=0.1).network
    params = random_params(make_task())
    spared, whole = (
        jax.jit(function).lower(params, batch, key).compile()
        for function in (
            network.logits,
            lambda params, batch, key: network.run(params, batch.tokens, batch.target_positions, key, True).logits,
        )
    )
    assert_trees_close(spared(params, batch, key), whole(params, batch, key))
    assert spared.cost_analysis()["flops"] < 0.95 * whole.cost_analysis()["flops"]


def test_dropout_is_unbiased_and_independent_along_every_axis_and_between_keys():
    draw = jax.jit(lambda seed: dropout(jnp.ones((8, 4, 128, 128)), 0.1, jax.random.key(seed)))
    values = np.asarray(draw(0))
    dropped = values == 0
    assert dropped.mean() == pytest.approx(0.1, abs=0.002)
    assert values.mean() == pytest.approx(1, abs=0.002)
    for other in [np.asarray(draw(1)) == 0, *(np.roll(dropped, 1, axis) for axis in range(4))]:
        assert abs(np.corrcoef(dropped.ravel(), other.ravel())[0, 1]) < 0.005


def test_bfloat16_reaches_the_matrix_products_and_nothing_delicate():
    trainer = make_trainer(make_task(precision="bfloat16"))
    traced = trainer.step.trace(trainer.state_shapes, packed_rows())
    types = {}
    for equation in equations(traced.jaxpr.jaxpr):
        types.setdefault(equation.primitive.name, set()).update(str(var.aval.dtype) for var in equation.invars)
    assert types["dot_general"] >= {"bfloat16"}
    for softmax_loss_norm_or_optimizer in ("exp", "log", "reduce_max", "rsqrt", "sqrt", "erf"):
        assert types[softmax_loss_norm_or_optimizer] == {"float32"}
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(traced.out_info)} == {"float32", "int32"}


def test_bfloat16_is_close_to_float32():
    batch, params = masked_rows(), random_params(make_task())
    full, half = (jax.jit(make_task(precision=name).loss)(params, batch, None) for name in ("float32", "bfloat16"))
    assert 0 < abs(half["mlm_loss"].total / full["mlm_loss"].total - 1) < 0.01
