import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from flax.traverse_util import flatten_dict

from jbert.config import Compute
from jbert.config.families import BertArchitecture
from jbert.config.loading import read_config
from jbert.models import bert
from jbert.models.variant_encoder import VariantEncoder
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


@pytest.mark.parametrize("name", ["large", "base", "tiny"])
def test_the_published_configs_run_the_classes_of_bert_py_and_no_other_model_code(name):
    config, classes = read_config(name, {}), set()
    task = Mlm(config.pretrain, setup_of(config.model.architecture))
    params, batch = task.network.shapes(), jax.eval_shape(task.prepare, packed_rows(), jax.random.key(0))

    def record(call, arguments, options, context):
        classes.add(type(context.module))
        return call(*arguments, **options)

    with nn.intercept_methods(record):
        jax.eval_shape(task.loss, params, batch, jax.random.key(0))
    assert {module for module in classes if module.__module__.startswith("jbert.models")} == {
        type(task.network),
        bert.BertEmbeddings,
        bert.BertAttention,
        bert.BertLayer,
        bert.Pooler,
        bert.BertEncoder,
        bert.MlmHead,
        bert.NspHead,
    }


def test_bert_needs_only_its_own_keys_and_the_variants_agree_with_it_where_nothing_varies():
    model = dataclasses.replace(MODEL, dropout=0.1, attention_dropout=0.1)
    plain = BertArchitecture(**{key: getattr(model, key) for key in vars(BertArchitecture())})
    tokens, key = packed_rows().tokens, jax.random.key(0)
    encoders = bert.BertEncoder(plain, Compute(), TOKENIZER.size), VariantEncoder(model, Compute(), TOKENIZER.size)
    params = {"params": random_params(make_task())["encoder"]}
    np.testing.assert_array_equal(*(jax.jit(encoder.apply)(params, tokens, key).hidden for encoder in encoders))
    for head in (bert.MlmHead(plain, Compute(), 5), bert.NspHead(plain, Compute(), 2)):
        jax.eval_shape(head.init, key, jnp.zeros((1, 2, plain.hidden)), jnp.zeros((5, plain.hidden)))


@pytest.mark.parametrize("change", [{"gated": True}, {"sentence_types": 0}, {"biases": ()}, {"windows": (8,)}])
def test_another_familys_key_makes_a_model_a_variant(change):
    assert dataclasses.replace(MODEL, family="roberta", sentence_types=1, activation="relu").is_bert
    assert not dataclasses.replace(MODEL, **change).is_bert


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
        lambda batch: bert.BertEncoder(MODEL, Compute(), TOKENIZER.size).apply(params, batch.tokens, all_layers=True)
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
    at_targets, everywhere = (
        jax.jit(function).lower(params, batch, key).compile()
        for function in (
            network.logits,
            lambda params, batch, key: network.run(params, batch.tokens, batch.target_positions, key, True).logits,
        )
    )
    assert_trees_close(at_targets(params, batch, key), everywhere(params, batch, key))
    assert at_targets.cost_analysis()["flops"] < 0.95 * everywhere.cost_analysis()["flops"]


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
