"""What classification and tagging share: named labels, and `finetune.class_weights`."""

import abc
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jbert.data.labelled.labels import Labels, is_number, read_label_names
from jbert.data.rows.sequences import SequenceGroup
from jbert.errors import UserError
from jbert.tasks.base.finetune import Example, FinetuneTask
from jbert.types import Batch

_BALANCED = ("balanced",)


class LabelTask(FinetuneTask[Example]):
    """A task whose head has a logit for each of `config.labels`."""

    @functools.cached_property
    def labels(self) -> Labels:
        return Labels(self.config.labels)

    @property
    def is_multi_label(self) -> bool:
        return False

    @abc.abstractmethod
    def label_indices(self, group: SequenceGroup) -> list[int]:
        """Return the index of every label among the group's targets."""

    @staticmethod
    def read_settings(settings: Mapping[str, Any], outputs: int | None) -> dict[str, Any]:
        return {"labels": read_label_names(settings, outputs)}

    def write_settings(self) -> dict[str, Any]:
        return self.labels.settings()

    def describe(self) -> str:
        return f"{super().describe()}; {self.labels.describe(self.config.class_weights)}"

    def count_labels(self, groups: Sequence[SequenceGroup]) -> str:
        return self.labels.counts([index for group in groups for index in self.label_indices(group)])

    def balanced_config(self, groups: Sequence[SequenceGroup]) -> Any:
        """Weigh all classes alike. With several labels to an example, weigh each label's presence like its absence."""
        if self.config.class_weights != _BALANCED:
            self.class_weights()  # to refuse a wrong entry before training
            return self.config
        names, indices = self.config.labels, [index for group in groups for index in self.label_indices(group)]
        counts = np.bincount(indices, minlength=len(names))
        totals = np.maximum(len(groups) - counts, 1) if self.is_multi_label else len(indices) / np.count_nonzero(counts)
        weights = totals / np.maximum(counts, 1)
        entries = tuple(f"{names[index]}:{weights[index]:.6g}" for index in np.flatnonzero(counts))
        return dataclasses.replace(self.config, class_weights=entries)

    def class_weights(self) -> np.ndarray:
        """Return each label's weight, from entries such as `spam:5`. A label without an entry has the weight 1."""
        weights = np.ones(len(self.config.labels), np.float32)
        for entry in () if self.config.class_weights == _BALANCED else self.config.class_weights:
            name, colon, number = entry.rpartition(":")
            if not (colon and is_number(number) and 0 < float(number) < math.inf):
                raise UserError(
                    f"finetune.class_weights cannot hold `{entry}`. Set it to `balanced`, or to labels with weights "
                    f"above 0, as in {self.config.labels[-1]}:5."
                )
            weights[self.labels.index(name, "finetune.class_weights")] = float(number)
        return weights

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        """Weigh each target by its class, which makes the loss a weighted mean, as in PyTorch."""
        if self.config.class_weights and not self.is_multi_label:
            weights, classes = self.class_weights(), jnp.asarray(batch.targets[self.name][..., 0], jnp.int32)
            scaled = jnp.asarray(weights / weights.min())  # The step needs weights of 1 or more. The scale cancels.
            batch = batch._replace(weights=batch.weights | {self.name: batch.weights[self.name] * scaled[classes]})
        return super().prepare(batch, key)

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets[:, 0].astype(int))

    def mean(self, outputs: Sequence[Any]) -> Any:
        return self.labels.mean(outputs)
