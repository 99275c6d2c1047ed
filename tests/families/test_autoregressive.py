"""GPT, GPT-2, CTRL, Reformer and XLNet against Transformers, with odd shapes and every parameter random."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import jbert
from jbert.config import Compute, NoKeys, PermutationConfig
from jbert.data.rows.sequences import Shape, join, to_batch
from jbert.families import family_of
from jbert.families.naming import Naming
from jbert.loading.sources import load_weights
from jbert.models.xlnet import Memory, Permutation
from jbert.nn.cache import empty_caches
from jbert.tasks.base.task import Setup
from jbert.tasks.causal_lm import CausalLm
from jbert.tasks.permutation_lm import PermutationLm
from jbert.types import TEXT, Batch, Tokens
from tests.support.helpers import jbert as command
from tests.support.published import PIECES, publish

DECODERS = ["GPT2LMHeadModel", "OpenAIGPTLMHeadModel", "CTRLLMHeadModel", "ReformerModelWithLMHead"]
EXACTLY_CAUSAL = [(name, {}) for name in DECODERS[:3]] + [(DECODERS[3], dict(attn_layers=["local", "local"]))]
NO_DROPOUT = dict(hidden_dropout_prob=0.0, local_attention_probs_dropout_prob=0.0)


def random_ids(rows, length, seed=0):
    return np.random.default_rng(seed).integers(5, len(PIECES), (rows, length))


def whole_rows(ids, segment_ids=None, positions=None):
    positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape) if positions is None else positions
    return Tokens(ids, ids * 0, positions, np.ones_like(ids) if segment_ids is None else segment_ids)


def with_our_rotations(shape):
    """Transformers draws them with `torch.randn` at each call."""
    size = (shape.heads, shape.attention_size // shape.heads, shape.hashes, sum(shape.buckets) // 2)
    return mock.patch("torch.randn", return_value=torch.tensor(np.array(jax.random.normal(jax.random.key(0), size))))


def task_for(weights, kind=CausalLm, config=NoKeys(), compute=Compute()):  # noqa: B008
    return kind(config, Setup(weights.network.architecture, weights.tokenizer, 64, compute))


def assert_same_gradients(task, params, batch, reference, reference_loss):
    def loss(params):
        total, weight = task.loss(params, batch, None)[f"{task.term}_loss"]
        return total / weight

    value, gradients = jax.jit(jax.value_and_grad(loss))(params)
    assert value == pytest.approx(reference_loss.item(), abs=1e-5)
    reference_loss.backward()
    shape = task.network.architecture
    tensors = Naming(family_of(shape), shape, [task.term]).to_tensors(jax.device_get(gradients))
    expected = {
        name: parameter.grad.numpy() for name, parameter in reference.named_parameters() if parameter.grad is not None
    }
    assert tensors.keys() - expected.keys() <= {"lm_head.bias"}  # which a Reformer holds and does not use
    assert expected.keys() <= tensors.keys()
    for name, gradient in expected.items():
        np.testing.assert_allclose(tensors[name], gradient, atol=1e-5, err_msg=name)
    assert max(np.abs(gradient).max() for gradient in expected.values()) > 0.01


@pytest.mark.parametrize(
    ("name", "settings", "compute"),
    [
        *((name, {}, Compute()) for name in DECODERS[:3]),
        (DECODERS[0], dict(tie_word_embeddings=False), Compute(scan=True, remat="full")),
        (DECODERS[3], NO_DROPOUT, Compute()),
        (DECODERS[3], NO_DROPOUT | dict(num_hashes=1, num_buckets=6, axial_pos_embds=False), Compute()),
    ],
)
@pytest.mark.slow
def test_a_decoders_logits_loss_and_gradients_are_transformers(tmp_path, name, settings, compute):
    reference, weights = publish(tmp_path, name, **settings), load_weights(tmp_path)
    ids = random_ids(2, 64)
    is_real = np.arange(64) < np.array([[64], [37]])
    reference.train(name == DECODERS[3])  # whose backward pass needs it
    with with_our_rotations(weights.network.architecture):
        labels = torch.tensor(np.where(is_real, ids, -100))
        expected = reference(
            torch.tensor(ids), attention_mask=torch.tensor(is_real).long(), labels=labels, use_cache=False
        )
        logits = jax.jit(weights.network.apply)({"params": weights.params}, ids, is_real.astype(int))["logits"]
        np.testing.assert_allclose(logits[is_real], expected.logits.detach()[is_real], atol=2e-5)

        has_target = np.pad(is_real[:, 1:], [(0, 0), (0, 1)]).astype(np.float32)
        batch = Batch({TEXT: whole_rows(ids, is_real.astype(int))}, {}, {"lm": np.roll(ids, -1, 1)}, {"lm": has_target})
        assert_same_gradients(task_for(weights, compute=compute), weights.params, batch, reference, expected.loss)


@pytest.mark.parametrize("length", [3, 7, 21])
def test_a_reformer_pads_a_row_to_its_chunks_as_transformers_does(tmp_path, length):
    reference = publish(tmp_path, DECODERS[3], chunk_size_feed_forward=0)
    weights, ids = load_weights(tmp_path), random_ids(2, length)
    with with_our_rotations(weights.network.architecture), torch.no_grad():
        expected = reference(torch.tensor(ids), use_cache=False).logits
    logits = jax.jit(weights.network.apply)({"params": weights.params}, ids)["logits"]
    np.testing.assert_allclose(logits, expected, atol=2e-5)


@pytest.mark.parametrize(("name", "settings"), EXACTLY_CAUSAL)
def test_no_token_has_any_effect_on_an_earlier_one_or_on_another_document(tmp_path, name, settings):
    publish(tmp_path, name, **settings)
    weights, ids = load_weights(tmp_path), np.repeat(random_ids(1, 24), 25, axis=0)
    ids[np.arange(1, 25), np.arange(24)] = 4  # row n + 1 differs at position n
    segment_ids, positions = np.repeat([1, 2, 3], [9, 11, 4]), np.concatenate([np.arange(n) for n in (9, 11, 4)])
    tokens = whole_rows(ids, *(np.broadcast_to(values, ids.shape) for values in (segment_ids, positions)))
    run = jax.jit(lambda tokens: weights.network.run(weights.params, tokens, {"lm": None}).logits["lm"])
    before = run(jax.tree.map(lambda rows: np.repeat(rows[:1], 25, axis=0), tokens))
    has_changed = np.asarray((run(tokens) != before).any(axis=-1))[1:]
    may_change = (segment_ids[:, None] == segment_ids) & (np.arange(24)[:, None] <= np.arange(24))
    assert not has_changed[~may_change].any()
    assert has_changed.diagonal().all()
    assert has_changed[1, 4]


def test_under_lsh_no_value_flows_from_a_later_token_or_another_document(tmp_path):
    """A later token does move the borders of the sorted chunks, as it does in Transformers."""
    publish(tmp_path, DECODERS[3])
    weights, segment_ids = load_weights(tmp_path), np.repeat([[1, 2]], [12, 20], axis=1)
    tokens = whole_rows(np.arange(5, 37)[None], segment_ids)

    def logit(params):
        return weights.network.run(params, tokens, {"lm": None}).logits["lm"][0, 22].sum()

    gradients = jax.jit(jax.grad(logit))(weights.params)["encoder"]["embeddings"]["tokens"]["embedding"][5:37]
    assert np.flatnonzero(np.abs(gradients).sum(axis=1)).tolist() == list(range(12, 23))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *EXACTLY_CAUSAL,
        # With LSH in a lower layer, a new token can change what the earlier ones put in the cache.
        (DECODERS[3], dict(attn_layers=["local", "lsh"])),
        (DECODERS[3], dict(attn_layers=["local", "lsh"], num_hashes=1, local_attn_chunk_length=16)),
    ],
)
@pytest.mark.slow
def test_a_cached_step_equals_the_full_forward_pass(tmp_path, name, settings):
    publish(tmp_path, name, **settings)
    weights, ids, lengths = load_weights(tmp_path), random_ids(2, 32), np.array([3, 7])
    network, params = weights.network, {"params": weights.params}
    multiple = network.architecture.row_multiple or 32
    step = jax.jit(functools.partial(network.apply, params, method="next_logits"))
    whole = jax.jit(lambda ids, is_real: network.apply(params, ids, is_real)["logits"])

    def expected(row, length):
        padded = -(-length // multiple) * multiple
        return whole(ids[row : row + 1, :padded], (np.arange(padded) < length)[None].astype(int))[0, length - 1]

    width = min(multiple * -(-7 // multiple), 16)
    prompts = whole_rows(ids[:, :width], (np.arange(width) < lengths[:, None]).astype(int))
    logits, caches = step(prompts, empty_caches(network.architecture, network.compute, 2, 32), lengths[:, None] - 1)
    for _ in range(25):
        np.testing.assert_allclose(
            logits[:, 0], [expected(*row_and_length) for row_and_length in enumerate(lengths)], atol=1e-5
        )
        logits, caches = step(whole_rows(ids[[0, 1], lengths][:, None], None, lengths[:, None]), caches)
        lengths = lengths + 1


@pytest.mark.slow
def test_reversible_layers_give_the_gradients_of_stored_ones_with_dropout_too(tmp_path):
    publish(tmp_path, DECODERS[3], hidden_dropout_prob=0.2, local_attention_probs_dropout_prob=0.2)
    weights, tokens = load_weights(tmp_path), whole_rows(random_ids(2, 24))

    def gradients(network, all_layers):
        def loss(params):
            return jnp.sin(network.encode(params, tokens, key=jax.random.key(1), all_layers=all_layers).hidden).mean()

        return jax.jit(jax.grad(loss))(weights.params)["encoder"]

    whole = weights.network.clone(
        architecture=dataclasses.replace(weights.network.architecture, feed_forward_chunk=None)
    )
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-6),
        gradients(weights.network, False),
        gradients(whole, True),
    )


@pytest.mark.parametrize("compute", [Compute(), Compute(scan=True, remat="full")])
@pytest.mark.slow
def test_xlnets_two_streams_and_memory_give_transformers_loss_and_gradients(tmp_path, compute):
    reference, weights = publish(tmp_path, "XLNetLMHeadModel"), load_weights(tmp_path)
    task = task_for(weights, PermutationLm, PermutationConfig(mask_rate=0.3, memory=5), compute)
    words, earlier = random_ids(2, 17).tolist(), random_ids(2, 5, seed=1)
    pairs = [[join(weights.tokenizer, text[:cut], text[cut:])] for text, cut in zip(words, (6, 11), strict=True)]
    batch = to_batch(pairs, Shape(2, 20, 1), "")._replace(memory=whole_rows(earlier))
    batch = jax.device_get(task.prepare(batch, jax.random.key(0)))
    ranks, positions, is_used = batch.noise["ranks"], batch.target_positions["plm"], batch.weights["plm"] > 0
    assert is_used.sum(axis=1).tolist() == [5, 5]

    with torch.no_grad():
        memory = reference(torch.tensor(earlier), use_mems=True).mems
    expected = reference(
        torch.tensor(batch.tokens.ids).long(),
        token_type_ids=torch.tensor(batch.tokens.type_ids).long(),
        mems=memory,
        perm_mask=torch.tensor((ranks[:, None] >= 0) & (ranks[:, None] >= ranks[:, :, None])).float(),
        target_mapping=torch.eye(20)[torch.tensor(positions).long()] * torch.tensor(is_used)[..., None],
        labels=torch.tensor(np.where(is_used, batch.targets["plm"], -100)).long(),
    )
    logits = jax.jit(task.logits)(weights.params, batch)["plm"]
    np.testing.assert_allclose(logits[is_used], expected.logits.detach()[is_used], atol=2e-5)
    assert_same_gradients(task, weights.params, batch, reference, expected.loss)


def test_an_xlnet_target_sees_neither_itself_nor_a_later_one_nor_another_example(tmp_path):
    publish(tmp_path, "XLNetLMHeadModel")
    weights, segment_ids = load_weights(tmp_path), np.repeat([[1, 2, 3]], [8, 6, 2], axis=1)
    ranks = np.full((1, 16), -1.0)
    ranks[0, [2, 5, 6, 10, 14, 15]] = [0.7, 0.2, 0.5, 0.9, 0.1, 0.3]
    permutation, states = Permutation(ranks, np.array([[2, 5, 6, 10, 14]])), np.ones((3, 1, 4, 18), np.float32)

    @jax.jit
    def logits(ids, states):
        tokens, memory = whole_rows(ids, segment_ids), Memory(states, np.ones((1, 4), int))
        order = jax.tree.map(jnp.asarray, permutation)
        return weights.network.run(weights.params, tokens, {"plm": None}, permutation=order, memory=memory).logits

    ids = random_ids(1, 16)

    def affected(ids_now, states_now=states):
        changes = (logits(ids_now, states_now)["plm"] != logits(ids, states)["plm"]).any(axis=-1)
        return permutation.targets[np.asarray(changes)].tolist()

    changed = {place: affected(np.where(np.arange(16) == place, 4, ids)) for place in (0, 2, 5, 6, 9, 10, 14, 15)}
    assert changed == {0: [2, 5, 6], 2: [], 5: [2, 6], 6: [2], 9: [10], 10: [], 14: [], 15: []}
    assert affected(ids, -states) == [2, 5, 6]


BARE = [f"{stem}Model" for stem in ("GPT2", "OpenAIGPT", "CTRL", "Reformer", "XLNet")]
FINE_TUNED = [
    *(f"{stem}ForSequenceClassification" for stem in ("GPT2", "OpenAIGPT", "CTRL", "XLNet")),
    *("GPT2DoubleHeadsModel", "OpenAIGPTDoubleHeadsModel", "GPT2ForTokenClassification", "GPT2ForQuestionAnswering"),
    *("XLNetForMultipleChoice", "XLNetForQuestionAnsweringSimple", "XLNetForTokenClassification"),
]


@pytest.mark.parametrize("name", [*DECODERS, "XLNetLMHeadModel", *BARE, *FINE_TUNED])
def test_an_export_has_the_tensors_that_were_imported_and_passes_its_trial(tmp_path, name):
    reference = publish(tmp_path / "published", name)
    jbert.load(tmp_path / "published").export(tmp_path / "export")
    again, notes = getattr(transformers, name).from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(notes.values())
    for key, tensor in reference.state_dict().items():
        if key != "lm_head.bias" or name != DECODERS[3]:
            assert torch.equal(again.state_dict()[key], tensor), key


@pytest.mark.parametrize(
    ("name", "format"),
    [
        *((name, "onnx") for name in (*DECODERS[:3], FINE_TUNED[0])),
        *((name, "stablehlo") for name in (DECODERS[2], FINE_TUNED[3])),
    ],
)
def test_the_other_formats_pass_their_trials(tmp_path, name, format):
    publish(tmp_path / "published", name)
    outcome = command("export", f"--model={tmp_path}/published", f"--output={tmp_path}/export", f"--format={format}")
    assert "the export's outputs are within" in outcome.err


@pytest.mark.parametrize(
    ("name", "format"), [(DECODERS[3], "onnx"), (DECODERS[3], "stablehlo"), ("XLNetLMHeadModel", "onnx")]
)
def test_a_format_that_cannot_hold_a_model_says_so(tmp_path, name, format):
    publish(tmp_path / "published", name)
    with pytest.raises(jbert.UserError, match="Pass --format=hf"):
        jbert.load(tmp_path / "published").export(tmp_path / "export", format)
    assert not (tmp_path / "export").exists()
