"""Each objective on packed rows, against its definition in PyTorch on the same examples, one to a row."""

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

from jbert.config import Config, PretrainConfig
from jbert.data.rows.packing import PackedRows
from jbert.families import FAMILIES
from jbert.families.naming import Naming
from jbert.loading.sources import load_weights
from jbert.runs.resolve import with_task
from jbert.tasks import task_of
from jbert.tasks.distill import Distill
from jbert.types import means
from tests.support.helpers import article_lengths, corpus_of, examples_in
from tests.support.models import assert_trees_close, make_trainer, setup_of
from tests.support.published import TOKENIZER, publish

IGNORED = -100


def task_and_params(folder, config, teacher=None, **changes):
    weights = load_weights(folder)
    setup = setup_of(weights.network.architecture, TOKENIZER, 64, teacher, dropout=0, attention_dropout=0, **changes)
    task_type = Distill if teacher else task_of(with_task(Config(pretrain=config), setup.architecture))
    return task_type(config, setup), weights.params


def run(task, params):
    """A batch with its targets, and the figures and gradients on it."""
    corpus = corpus_of(article_lengths(60, sentence=5, sentences=4), TOKENIZER.size)
    rows = PackedRows(corpus, TOKENIZER, task.config, 48, (0,))(np.arange(4))
    batch = jax.device_get(jax.jit(task.prepare)(rows, jax.random.key(0)))
    assert batch.tokens.segment_ids.max() > 2
    gradients, stats = jax.device_get(jax.jit(make_trainer(task).gradients)(params, batch, None, task.frozen))
    return batch, means(stats), gradients


def unpacked(batch, values, padding=0):
    parts = [torch.tensor(np.asarray(values)[row, span]) for row, _, span in examples_in(batch)]
    return torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_value=padding)


def at_masks(batch, values, elsewhere):
    spread = np.full(batch.tokens.ids.shape, elsewhere, values.dtype)
    rows, slots = batch.weights["mlm"].nonzero()
    spread[rows, batch.target_positions["mlm"][rows, slots]] = values[rows, slots]
    return unpacked(batch, spread, elsewhere)


def inputs_of(batch, reference):
    columns = {"input_ids": batch.tokens.ids, "attention_mask": batch.tokens.segment_ids > 0}
    if getattr(reference.config, "type_vocab_size", 0) > 1:
        columns["token_type_ids"] = batch.tokens.type_ids
    return {name: unpacked(batch, values).long() for name, values in columns.items()}


def labels_of(batch):
    return at_masks(batch, batch.targets["mlm"], IGNORED).long()


def assert_same_gradients(network, gradients, reference, tolerance=1e-5):
    tensors = Naming(FAMILIES[reference.config.model_type], network.architecture).to_tensors(gradients)
    expected = {name: value.grad.numpy() for name, value in reference.named_parameters() if value.grad is not None}
    assert_trees_close(tensors, expected, tolerance)


@pytest.mark.parametrize(
    ("architecture", "config", "changes"),
    [
        ("RobertaForMaskedLM", PretrainConfig(nsp=False), {}),
        ("AlbertForPreTraining", PretrainConfig(nsp=False, sop=True, max_ngram=3), {"scan": True}),
        ("LongformerForMaskedLM", PretrainConfig(nsp=False), {"remat": "attention"}),
        ("ModernBertForMaskedLM", PretrainConfig(nsp=False, mask_rate=0.3), {"scan": True, "remat": "full"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_masked_models(tmp_path, architecture, config, changes):
    reference = publish(tmp_path, architecture)
    task, params = task_and_params(tmp_path, config, **changes)
    batch, figures, gradients = run(task, only(params, task.network.shapes()))
    labels = {"labels": labels_of(batch)}
    if config.sop:
        order = np.where(batch.weights["sop"] > 0, batch.targets["sop"], IGNORED)
        labels["sentence_order_label"] = torch.tensor([order[row, slot] for row, slot, _ in examples_in(batch)]).long()
    loss = reference(**inputs_of(batch, reference), **labels).loss
    loss.backward()
    assert figures["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_gradients(task.network, gradients, reference)


def only(params, shapes):
    return {name: only(params[name], part) if isinstance(part, dict) else params[name] for name, part in shapes.items()}


def test_replaced_token_detection(tmp_path):
    discriminator = publish(tmp_path / "d", "ElectraForPreTraining")
    narrow = dict(hidden_size=8, num_attention_heads=1, intermediate_size=12)
    generator = publish(tmp_path / "g", "ElectraForMaskedLM", **narrow)
    discriminator.get_input_embeddings().padding_idx = None  # the generator may sample [PAD], which then learns
    generator.electra.embeddings = discriminator.electra.embeddings
    generator.generator_lm_head.weight = discriminator.electra.embeddings.word_embeddings.weight
    task, params = task_and_params(
        tmp_path / "d", PretrainConfig(nsp=False, generator_size=0.5, random_share=0, kept_share=0.15)
    )
    params = only(
        params | {"generator": load_weights(tmp_path / "g").params}, jax.eval_shape(task.init, jax.random.key(0))
    )
    batch, figures, gradients = run(task, params)

    inputs, labels = inputs_of(batch, generator), labels_of(batch)
    guessed = generator(**inputs, labels=labels)
    quantiles = at_masks(batch, batch.noise["quantiles"], 0)
    samples = torch.searchsorted(guessed.logits.detach().softmax(-1).cumsum(-1), quantiles[..., None])[..., 0]
    is_masked = labels != IGNORED
    is_replaced = is_masked & (samples != labels)
    shown = inputs | {"input_ids": torch.where(is_masked, samples, inputs["input_ids"])}
    judged = discriminator(**shown, labels=is_replaced.long())
    (loss := guessed.loss + 50 * judged.loss).backward()

    expected = {"loss": loss, "mlm_loss": guessed.loss, "rtd_loss": judged.loss}
    expected["replaced"] = is_replaced.sum() / inputs["attention_mask"].sum()
    assert {name: figures[name] for name in expected} == pytest.approx({k: v.item() for k, v in expected.items()}, 1e-5)
    for (network, part), reference in zip(task.parts(gradients).values(), (discriminator, generator), strict=True):
        assert_same_gradients(network, part, reference, 1e-4)


@pytest.mark.parametrize("soft_targets", ["everywhere", "masked"])
def test_distillation(tmp_path, soft_targets):
    student = publish(tmp_path / "student", "DistilBertForMaskedLM", spread=0.3)
    teacher = publish(tmp_path / "teacher", "BertForMaskedLM", vocab_size=TOKENIZER.size + 3)
    config = PretrainConfig(nsp=False, mlm_weight=2, soft_weight=5, cosine_weight=3, soft_targets=soft_targets)
    task, params = task_and_params(tmp_path / "student", config, load_weights(tmp_path / "teacher")[1:3])
    batch, figures, gradients = run(task, params)

    labels, real = labels_of(batch), unpacked(batch, batch.tokens.segment_ids) > 0
    outputs = student(**inputs_of(batch, student), labels=labels, output_hidden_states=True)
    with torch.no_grad():
        taught = teacher(**inputs_of(batch, teacher), output_hidden_states=True)
    scored = real if soft_targets == "everywhere" else labels != IGNORED
    targets = (taught.logits[scored][:, : TOKENIZER.size] / 2).softmax(-1)
    soft = 4 * functional.kl_div((outputs.logits[scored] / 2).log_softmax(-1), targets, reduction="batchmean")
    pair = outputs.hidden_states[-1][real], taught.hidden_states[-1][real]
    cosine = functional.cosine_embedding_loss(*pair, torch.ones(int(real.sum())))
    (loss := 2 * outputs.loss + 5 * soft + 3 * cosine).backward()

    expected = {"loss": loss, "mlm_loss": outputs.loss, "soft_loss": soft, "cosine_loss": cosine}
    assert {name: figures[name] for name in expected} == pytest.approx({k: v.item() for k, v in expected.items()}, 1e-5)
    assert_same_gradients(task.network, gradients, student, 1e-4)
