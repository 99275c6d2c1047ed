import dataclasses

import jax
import numpy as np
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight

from jbert.config import FinetuneConfig
from jbert.data.labelled.tags import TagExample
from jbert.data.labelled.texts import TextExample
from jbert.data.rows.sequences import Shape, to_batch
from jbert.errors import UserError
from jbert.tasks import TASKS
from tests.support.models import MODEL, setup_of

LABELS = ("a", "b", "c:d")
CLASSES = [0, 0, 0, 0, 1, 2, 2]


def weighted_loss(name, examples, weights, **keys):
    """With the logits and the targets that it came from."""
    config = FinetuneConfig(labels=LABELS, class_weights=weights, **keys)
    task = TASKS[name](config, setup_of(MODEL))
    groups = task.training_sequences(examples)
    task = TASKS[name](dataclasses.replace(config, **vars(task.balanced_config(groups))), task.setup)
    batch = to_batch(groups, Shape(len(groups) + 1, 16, 8), name, groups[0][0].targets.shape[1])
    logits, is_used = np.random.default_rng(0).standard_normal((batch.size, 8, 3), np.float32), batch.weights[name] > 0
    weights = task.prepare(batch, jax.random.key(0)).weights[name]
    loss = (task.slot_losses(logits, batch.targets[name], batch) * weights).sum() / max(weights.sum(), 1)
    return float(loss), torch.tensor(logits[is_used]), torch.tensor(batch.targets[name][is_used])


@pytest.mark.parametrize("name", ["classify", "tag"])
@pytest.mark.parametrize(
    ("entries", "weights"),
    [
        (("balanced",), compute_class_weight("balanced", classes=np.arange(3), y=CLASSES)),
        (("A:0.01", "c:d:0.02", "b:0.04"), [0.01, 0.04, 0.02]),
    ],
)
def test_the_loss_is_pytorchs(name, entries, weights):
    names = tuple(LABELS[number] for number in CLASSES)
    texts = [TextExample("", None, "w7", None, label) for label in names]
    examples = texts if name == "classify" else [TagExample("", 0, ("w7",) * len(names), names)]
    loss, logits, targets = weighted_loss(name, examples, entries, output="class")
    expected = torch.nn.functional.cross_entropy(logits, targets[:, 0].long(), torch.tensor(weights).float())
    assert loss == pytest.approx(expected.item(), abs=1e-5)


def test_with_several_labels_a_weight_is_that_of_a_labels_presence():
    examples = [TextExample("", None, "w7", None, labels) for labels in [("a",), ("a", "b"), ("a", "c:d"), ("c:d",)]]
    loss, logits, targets = weighted_loss("classify", examples, ("balanced",), output="labels")
    expected = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1 / 3, 3, 1]))(logits, targets)
    assert loss == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize(("entry", "message"), [("5", "as in c:d:5"), ("a:0", "above 0"), ("z:2", "`z` is not one")])
def test_an_entry_that_names_no_label_and_weight_is_refused(entry, message):
    with pytest.raises(UserError, match=message):
        weighted_loss("classify", [TextExample("", None, "w7", None, "a")], (entry,), output="class")
