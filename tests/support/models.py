"""A small task with batches and weights, for the tests that compile."""

import dataclasses

import jax
import numpy as np
from jax.sharding import Mesh

from jbert.config import Architecture, Compute, OptimizerConfig, PretrainConfig
from jbert.config.loading import GivenConfig, read_config
from jbert.data.rows.packing import PackedRows
from jbert.distributed.mesh import place
from jbert.runs.compiler import StepCompiler
from jbert.runs.devices import devices_at_hand
from jbert.runs.kernel_choice import KernelChoice
from jbert.runs.resolve import resolve
from jbert.runs.run import set_up
from jbert.tasks.base.task import Setup
from jbert.tasks.mlm import Mlm
from jbert.training.optimizer import make_optimizer
from jbert.training.stages import plan_stages
from jbert.training.step import Trainer
from jbert.types import TEXT, Batch, Tokens
from tests.support.helpers import article_lengths, corpus_of, examples_in, numbered_tokenizer

TOKENIZER = numbered_tokenizer(100)
MODEL = Architecture(layers=2, hidden=24, heads=2, feed_forward=40, max_positions=64, dropout=0, attention_dropout=0)


def setup_of(architecture, tokenizer=TOKENIZER, seq_len=64, teacher=None, **changes):
    """`changes` are keys of the architecture or of its `Compute`."""
    compute = Compute(**{key: changes.pop(key) for key in vars(Compute()) if key in changes})
    return Setup(dataclasses.replace(architecture, **changes), tokenizer, seq_len, compute, teacher=teacher)


def make_task(**changes):
    return Mlm(PretrainConfig(), setup_of(MODEL, **changes))


def make_mesh(shape):
    return Mesh(np.array(jax.devices()[: np.prod(shape)]).reshape(shape), ("data", "fsdp", "tensor"))


def make_trainer(task=None, mesh=(1, 1, 1), micro_batches=1, optimizer="adamw", **options):
    optimizer = make_optimizer(OptimizerConfig(name=optimizer))
    task = task or make_task()
    precision = task.network.compute.precision
    return Trainer(task, optimizer, lambda step: 0.01, make_mesh(mesh), micro_batches, 0, precision, **options)


def resolved_here(config):
    return resolve(GivenConfig(config), devices_at_hand(config))


def run_of(config):
    return set_up(resolved_here(config))


def compiler_for(name, settings, capacity, kernels=("xla",), mesh=(1, 1, 1), vocab_size=0):
    config = read_config(name, settings)
    stages = plan_stages(config)
    choices = dict.fromkeys(stages, KernelChoice(list(kernels), ""))
    setup = Setup(config.model.architecture, TOKENIZER, config.train.seq_len, padded_vocab_size=vocab_size)
    return StepCompiler(config, Mlm(config.pretrain, setup), make_mesh(mesh), capacity, choices), stages


def random_params(task):
    """Large enough that attention is far from uniform, with no bias at 0 and no scale at 1."""
    draw = np.random.default_rng(0)

    def value(path, shape):
        return np.float32(path[-1].key == "scale") + 0.2 * draw.standard_normal(shape.shape, np.float32)

    return jax.tree.map_with_path(value, jax.eval_shape(task.init, jax.random.key(0)))


def packed_rows(rows=8, seq_len=48):
    corpus = corpus_of(article_lengths(60, sentence=5, sentences=4), TOKENIZER.size)
    return PackedRows(corpus, TOKENIZER, PretrainConfig(), seq_len, (0,))(np.arange(rows))


def masked_rows(rows=8, seq_len=48):
    return jax.device_get(jax.jit(make_task().prepare)(packed_rows(rows, seq_len), jax.random.key(0)))


def unpack(batch):
    """The same examples and targets, one example to a row."""
    rows = []
    for row, slot, span in examples_in(batch):

        def alone(array, row=row, span=span):
            return np.pad(array[row, span], (0, array.shape[1] - (span.stop - span.start)))

        places = batch.target_positions["mlm"][row]
        own = (places >= span.start) & (places < span.stop)
        rows.append(
            Batch(
                {TEXT: Tokens(*map(alone, batch.tokens._replace(segment_ids=np.ones_like(batch.tokens.ids))))},
                target_positions={"mlm": (places - span.start) * own, "nsp": np.zeros(1, np.int32)},
                targets={"mlm": batch.targets["mlm"][row], "nsp": batch.targets["nsp"][row, slot : slot + 1]},
                weights={"mlm": batch.weights["mlm"][row] * own, "nsp": batch.weights["nsp"][row, slot : slot + 1]},
            )
        )
    return jax.tree.map(lambda *arrays: np.stack(arrays), *rows)


def gradients_of(trainer, params, batch, key=None):
    return jax.device_get(
        jax.jit(trainer.gradients)(params, place(trainer.mesh, batch.take, np.arange(batch.size)), key)
    )


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for value in equation.params.values():
            if hasattr(inner := getattr(value, "jaxpr", value), "eqns"):
                yield from equations(inner)


def live_primitives(jaxpr):
    """The name of each equation whose results are read. XLA drops the others."""
    found = list(equations(jaxpr))
    read = {id(value) for equation in found for value in equation.invars}
    return [equation.primitive.name for equation in found if read & set(map(id, equation.outvars))]


def assert_trees_close(left, right, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=tolerance, equal_nan=False), left, right)
