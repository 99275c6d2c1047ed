"""Labels by name, and the probabilities that models give them."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jbert.errors import UserError


class Labels:
    """A model's labels, found by name in any case, or by number where the names are not numbers themselves."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        numbered = {} if any(map(is_number, names)) else {str(index): index for index in range(len(names))}
        folded = {_plain(name): index for index, name in enumerate(names)}
        self._indices = numbered | folded | {name: index for index, name in enumerate(names)}

    def index(self, label: str, place: str) -> int:
        index = self._indices.get(label, self._indices.get(_plain(label)))
        if index is None:
            known = ", ".join([*self.names[:30], "…"] if len(self.names) > 30 else self.names)
            raise UserError(
                f"{place}: the label `{label}` is not one of the model's: {known}. "
                "Mend it, or list every label in finetune.labels when you train."
            )
        return index

    def by_name(self, probabilities: np.ndarray) -> dict[str, np.ndarray]:
        """Probabilities in a form that does not depend on the labels' order. They lie along the last axis."""
        return {self._key(name): probabilities[..., index] for index, name in enumerate(self.names)}

    def mean(self, outputs: Sequence[dict[str, np.ndarray]]) -> np.ndarray:
        keys = list(map(self._key, self.names))
        if any(output.keys() != set(keys) for output in outputs):
            raise UserError("The models of an ensemble need the same labels, and these have not. Pass others.")
        return np.mean([np.stack([output[key] for key in keys], axis=-1) for output in outputs], axis=0)

    def settings(self) -> dict[str, Any]:
        """For a Hugging Face config.json."""
        return {"id2label": dict(enumerate(self.names)), "label2id": {name: n for n, name in enumerate(self.names)}}

    def describe(self) -> str:
        return f"{len(self.names)} label(s): {', '.join(self.names[:12])}"

    def _key(self, name: str) -> str:
        return _plain(name) if self.names[self._indices[_plain(name)]] == name else f"={name}"


def read_label_names(settings: Mapping[str, Any], outputs: int | None) -> tuple[str, ...]:
    """From a Hugging Face config.json. The head's size wins over the number of names."""
    names = settings.get("id2label") or {}
    return tuple(str(names.get(str(n), f"LABEL_{n}")) for n in range(len(names) if outputs is None else outputs))


def labels_seen(seen: Sequence[str], fold: bool = True) -> tuple[str, ...]:
    """Each in its first spelling, and in a natural order."""
    spellings = {_plain(label) if fold else label: label for label in reversed(seen)}
    names = sorted(spellings.values(), key=lambda name: (float(name) if is_number(name) else np.inf, name))
    if len(names) < 2:
        raise UserError(f"The training examples have {len(names)} label(s). Pass examples of at least two.")
    return tuple(names)


def is_number(text: str) -> bool:
    try:
        return bool(np.isfinite(float(text)))
    except ValueError:
        return False


def _plain(label: str) -> str:
    """A spreadsheet may write the label 1 as 1.0."""
    label = unicodedata.normalize("NFKC", label).strip().casefold()
    return label.removesuffix(".0") if is_number(label) else label


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
