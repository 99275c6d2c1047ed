"""T5, BART and Marian against Transformers, with odd shapes and every parameter random."""

import functools
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from transformers.models.t5.modeling_t5 import T5Attention

import jbert
from jbert.config import Architecture, Compute, Seq2SeqConfig
from jbert.data.rows.pair_rows import pair_batch
from jbert.families import family_of
from jbert.families.naming import Naming
from jbert.loading.sources import load_weights
from jbert.models.encoder_decoder import start_id
from jbert.models.network import padded_rows
from jbert.nn.cache import empty_caches
from jbert.nn.positions import relative_buckets
from jbert.tasks.base.task import Setup
from jbert.tasks.seq2seq import Seq2Seq
from tests.support.published import PIECES, publish

T5, BART, MARIAN = "T5ForConditionalGeneration", "BartForConditionalGeneration", "MarianMTModel"
GATED = dict(feed_forward_proj="gated-gelu", tie_word_embeddings=False)
MODELS = [(T5, {}), (T5, GATED), (BART, {}), (MARIAN, dict(activation_function="swish", scale_embedding=True))]


def random_pairs():
    draw = np.random.default_rng(0)
    return [
        tuple(draw.integers(5, len(PIECES), size) for size in sizes) for sizes in [(17, 5), (3, 14), (9, 1), (12, 11)]
    ]


def padded(texts, value):
    return torch.tensor(np.array([np.pad(text, (0, 20 - len(text)), constant_values=value) for text in texts]))


def task_for(weights, compute=Compute(), smoothing=0.0):  # noqa: B008
    return Seq2Seq(Seq2SeqConfig(smoothing), Setup(weights.network.architecture, weights.tokenizer, 64, compute))


def batch_of(weights, rows):
    return pair_batch(rows, (30, 21), start_id(weights.network.architecture, weights.tokenizer))


@pytest.mark.parametrize(
    ("name", "settings", "compute"),
    [*((*model, Compute()) for model in MODELS), (T5, {}, Compute(scan=True, remat="full"))],
)
@pytest.mark.slow
def test_logits_loss_and_gradients_are_transformers_packed_and_unpacked(tmp_path, name, settings, compute):
    reference, weights, pairs = publish(tmp_path, name, **settings), load_weights(tmp_path), random_pairs()
    sources, labels = padded([pair[0] for pair in pairs], 0), padded([pair[1] for pair in pairs], -100)
    expected = reference(sources, attention_mask=(sources > 0).long(), labels=labels, use_cache=False)
    expected.loss.backward()
    reference_gradients = {
        key: parameter.grad.numpy() for key, parameter in reference.named_parameters() if parameter.grad is not None
    }
    task, shape = task_for(weights, compute), weights.network.architecture
    assert shape.tie_embeddings == (settings != GATED)

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def loss(params, batch):
        total, weight = task.loss(params, batch, None)["seq2seq_loss"]
        return total / weight, task.network.logits(params, batch)["seq2seq"]

    for rows in ([[pair] for pair in pairs], [pairs[:3], [], pairs[3:], []]):
        batch = batch_of(weights, rows)
        (value, logits), gradients = loss(weights.params, batch)
        assert value == pytest.approx(expected.loss.item(), abs=1e-5)
        np.testing.assert_allclose(
            logits[batch.weights["seq2seq"] > 0], expected.logits.detach()[labels > 0], atol=2e-5
        )
        tensors = Naming(family_of(shape), shape, ["seq2seq"]).to_tensors(jax.device_get(gradients))
        assert tensors.keys() - reference_gradients.keys() <= {"final_logits_bias"}  # which Transformers does not train
        for key, gradient in reference_gradients.items():
            np.testing.assert_allclose(tensors[key], gradient, atol=1e-5, err_msg=key)
    assert max(np.abs(gradient).max() for gradient in reference_gradients.values()) > 0.01


def test_label_smoothing_is_pytorchs_and_stays_out_of_the_held_out_loss(tmp_path):
    publish(tmp_path, MARIAN, dropout=0.0)
    weights = load_weights(tmp_path)
    task, batch = task_for(weights, smoothing=0.3), batch_of(weights, [random_pairs()[:2]])
    logits = torch.tensor(np.array(jax.jit(task.network.logits)(weights.params, batch)["seq2seq"][0, :19]))
    for key, smoothing in [(jax.random.key(0), 0.3), (None, 0.0)]:
        total, weight = jax.jit(task.loss)(weights.params, batch, key)["seq2seq_loss"]
        targets = torch.tensor(batch.targets["seq2seq"][0, :19]).long()
        expected = torch.nn.functional.cross_entropy(logits, targets, label_smoothing=smoothing)
        assert total / weight == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("name", [T5, BART])
def test_a_token_bears_on_no_other_pair_and_on_no_earlier_target(tmp_path, name):
    publish(tmp_path, name)
    weights, pairs = load_weights(tmp_path), random_pairs()[:3]
    run = jax.jit(lambda batch: weights.network.logits(weights.params, batch)["seq2seq"][0, :20])

    def changed(side, place):
        other = [[np.array(text) for text in pair] for pair in pairs]
        other[1][side][place] = 4
        differs = (run(batch_of(weights, [other])) != run(batch_of(weights, [pairs]))).any(axis=-1)
        return np.flatnonzero(differs).tolist()

    assert changed(0, 1) == list(range(5, 19))
    assert changed(1, 6) == list(range(12, 19))
    assert changed(1, 13) == []


@pytest.mark.parametrize(("name", "settings"), MODELS[1:])
@pytest.mark.slow
def test_a_cached_step_equals_the_full_forward_pass(tmp_path, name, settings):
    publish(tmp_path, name, **settings)
    weights, (source, target) = load_weights(tmp_path), np.random.default_rng(0).integers(5, len(PIECES), (2, 2, 14))
    network, params, is_real = weights.network, {"params": weights.params}, (np.arange(14) < [[14], [5]]).astype(int)
    expected = jax.jit(network.apply)(params, source, is_real, decoder_input_ids=target)["logits"]
    step = jax.jit(functools.partial(network.apply, params, method="next_logits"))
    caches, source_tokens = empty_caches(network.architecture, network.compute, 2, 16), padded_rows(source, is_real)
    for place in range(14):
        tokens = padded_rows(target[:, place, None])._replace(positions=np.full((2, 1), place))
        logits, caches = step(tokens, caches, None, None if place else source_tokens)
        np.testing.assert_allclose(logits[:, 0], expected[:, place], atol=1e-5)


@pytest.mark.parametrize(("count", "farthest"), [(32, 128), (64, 256), (10, 17)])
@pytest.mark.parametrize("causal", [False, True])
def test_every_distance_has_transformers_bucket(count, farthest, causal):
    keys, shape = np.arange(601), Architecture(causal=causal, relative_buckets=count, relative_distance=farthest)
    expected = T5Attention._relative_position_bucket(torch.tensor(keys - 300), not causal, count, farthest)
    np.testing.assert_array_equal(relative_buckets(shape, np.array([[300]]), keys[None])[0, 0], expected)


@pytest.mark.parametrize(("name", "settings"), MODELS)
def test_an_export_has_the_tensors_that_were_imported_and_passes_its_trial(tmp_path, name, settings, caplog):
    reference = publish(tmp_path / "published", name, **settings)
    model = jbert.load(tmp_path / "published")
    model.export(tmp_path / "export")
    assert "the export's outputs are within" in caplog.text
    again, notes = getattr(transformers, name).from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(notes.values())
    for key, tensor in reference.state_dict().items():
        assert torch.equal(again.state_dict()[key], tensor), key
    assert jbert.load(tmp_path / "export").module.architecture == model.module.architecture
    for format in ("onnx", "stablehlo"):
        with pytest.raises(jbert.UserError, match="Pass --format=hf"):
            model.export(tmp_path / format, format)


def test_a_bare_bart_with_its_embeddings_under_another_name_has_a_head(tmp_path):
    publish(tmp_path, "BartModel")
    tensors = safetensors.numpy.load_file(path := tmp_path / "model.safetensors")
    tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    reference, model, ids = (
        getattr(transformers, BART).from_pretrained(tmp_path),
        jbert.load(tmp_path),
        np.array([[2, 9, 3]]),
    )
    logits = jax.jit(model.module.apply)({"params": model.params}, ids, decoder_input_ids=ids)["logits"]
    np.testing.assert_allclose(
        logits, reference(torch.tensor(ids), decoder_input_ids=torch.tensor(ids)).logits.detach(), atol=2e-5
    )


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (dict(decoder_ffn_dim=5), "encoder_ffn_dim and decoder_ffn_dim differ"),
        (dict(decoder_layers=2), "more than 2 layers"),
        (dict(tie_word_embeddings=False), "tie_word_embeddings=False"),
        (dict(decoder_start_token_id=7), "starts its decoder from token 7"),
        (dict(share_encoder_decoder_embeddings=False), "share_encoder_decoder_embeddings=False"),
    ],
)
def test_a_model_that_jbert_would_run_wrongly_is_refused(tmp_path, change, complaint):
    publish(tmp_path, MARIAN)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    with pytest.raises(jbert.UserError, match=complaint):
        jbert.load(tmp_path)
