import jax
import numpy as np
import pytest
import torch
import transformers

from jbert.families import bert
from jbert.families.naming import Naming
from jbert.types import means
from tests.support.models import (
    MODEL,
    TOKENIZER,
    assert_trees_close,
    gradients_of,
    make_task,
    make_trainer,
    masked_rows,
    random_params,
    unpack,
)


@pytest.fixture(scope="module")
def reference():
    """Transformers' losses and gradients on the examples, one to a row, through its own forward pass."""
    params, batch = random_params(make_task()), unpack(masked_rows())
    model = transformers.BertForPreTraining(
        transformers.BertConfig(vocab_size=TOKENIZER.size, **bert.FAMILY.write_config(MODEL, ("mlm", "nsp")))
    )
    with torch.no_grad():
        tensors = Naming(bert.FAMILY, MODEL).to_tensors(params)
        assert tensors.keys() == dict(model.named_parameters()).keys()
        for name, parameter in model.named_parameters():
            parameter.copy_(torch.tensor(tensors[name]))

    labels = np.full(batch.tokens.ids.shape, -100)
    rows, slots = batch.weights["mlm"].nonzero()
    labels[rows, batch.target_positions["mlm"][rows, slots]] = batch.targets["mlm"][rows, slots]
    is_next = np.where(batch.weights["nsp"] > 0, batch.targets["nsp"], -100)[:, 0]
    arrays = dict(
        input_ids=batch.tokens.ids, token_type_ids=batch.tokens.type_ids, attention_mask=batch.tokens.segment_ids
    )
    inputs = {name: torch.tensor(array).long() for name, array in arrays.items()}
    output = model(**inputs, labels=torch.tensor(labels), next_sentence_label=torch.tensor(is_next).long())
    output.loss.backward()

    figures = {"loss": output.loss.item()}
    for term, logits, targets in [
        ("mlm", output.prediction_logits, labels),
        ("nsp", output.seq_relationship_logits, is_next),
    ]:
        logits, targets = logits[targets >= 0], torch.tensor(targets[targets >= 0]).long()
        figures[f"{term}_loss"] = torch.nn.functional.cross_entropy(logits, targets).item()
        figures[f"{term}_accuracy"] = (logits.argmax(-1) == targets).float().mean().item()
    return figures, {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("packed", "settings"),
    [(False, {}), (True, {}), (True, dict(scan=True, remat="attention")), (True, dict(remat="full"))],
)
def test_losses_and_every_gradient_equal_transformers(reference, packed, settings):
    task, batch = make_task(**settings), masked_rows()
    assert batch.tokens.segment_ids.max() >= 3
    gradients, stats = gradients_of(make_trainer(task), random_params(task), batch if packed else unpack(batch))
    figures, expected = reference
    assert means(stats) == pytest.approx(figures, abs=1e-5)
    assert_trees_close(Naming(bert.FAMILY, MODEL).to_tensors(gradients), expected)


@pytest.mark.parametrize("text", [[], [TOKENIZER.cls_id, 7, TOKENIZER.sep_id]], ids=["padding", "one token"])
def test_nearly_empty_rows_give_finite_losses_and_gradients(text):
    task, batch = make_task(), jax.tree.map(np.zeros_like, masked_rows())
    batch.tokens.ids[0, : len(text)], batch.tokens.segment_ids[0, : len(text)] = text, 1
    batch = jax.device_get(jax.jit(task.prepare)(batch, jax.random.key(0)))
    gradients, stats = gradients_of(make_trainer(task), random_params(task), batch)
    assert stats["mlm_loss"].weight == bool(text)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((gradients, stats)))


def test_the_vocabulary_is_scored_at_the_chosen_positions_only():
    task, batch = make_task(), masked_rows(2, 64)
    assert jax.eval_shape(task.logits, random_params(task), batch)["mlm"].shape == (2, 10, TOKENIZER.size)
