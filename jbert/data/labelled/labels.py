"""Labels by name, and the probabilities that models give them."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbert.data.checks.labels import FASTTEXT_PREFIX
from jbert.errors import UserError

log = logging.getLogger(__name__)

_SHOWN_COUNTS = 30


class Probabilities(NamedTuple):
    """One model's, along the last axis and in the order of its labels."""

    labels: "Labels"
    values: np.ndarray


class Labels:
    """A model's labels, found by name in any case, or by number where the names are not numbers themselves."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        numbered = {} if any(map(is_number, names)) else {str(index): index for index in range(len(names))}
        folded = {_plain(name): index for index, name in enumerate(names)}
        self._indices = numbered | folded | {name: index for index, name in enumerate(names)}
        self._orders: dict[Labels, np.ndarray | slice] = {self: slice(None)}

    def index(self, label: str, place: str) -> int:
        index = self._indices.get(label, self._indices.get(_plain(label)))
        if index is None:
            known = ", ".join([*self.names[:30], "…"] if len(self.names) > 30 else self.names)
            raise UserError(
                f"{place}: the label `{label}` is not one of the model's: {known}. "
                "Mend it, or list every label in finetune.labels when you train."
            )
        return index

    def mean(self, outputs: Sequence[Any]) -> np.ndarray:
        """Of several models' `Probabilities`, in this model's order."""
        if not all(isinstance(output, Probabilities) for output in outputs):
            raise _unlike_labels()
        return np.mean([values[..., self._order_in(labels)] for labels, values in outputs], axis=0)

    def _order_in(self, other: "Labels") -> np.ndarray | slice:
        if other not in self._orders:
            theirs = {other._key(name): index for index, name in enumerate(other.names)}
            if theirs.keys() != set(map(self._key, self.names)):
                raise _unlike_labels()
            self._orders[other] = np.array([theirs[self._key(name)] for name in self.names])
        return self._orders[other]

    def settings(self) -> dict[str, Any]:
        """For a Hugging Face config.json."""
        return {"id2label": dict(enumerate(self.names)), "label2id": {name: n for n, name in enumerate(self.names)}}

    def describe(self, class_weights: Sequence[str] = ()) -> str:
        weighted = f"; weighted {', '.join(class_weights[:12])}" if class_weights else ""
        return f"{len(self.names)} label(s): {', '.join(self.names[:12])}{weighted}"

    def counts(self, indices: Sequence[int]) -> str:
        """How often each label is used: all of a few, and of many the commonest and the rarest."""
        counts = np.bincount(np.array(indices, int), minlength=len(self.names))
        shown = [f"{self.names[index]}: {counts[index]:,}" for index in np.argsort(-counts, kind="stable")]
        if len(shown) > 2 * _SHOWN_COUNTS:
            shown[_SHOWN_COUNTS:-_SHOWN_COUNTS] = [f"({len(shown) - 2 * _SHOWN_COUNTS:,} more)"]
        return ", ".join(shown)

    def _key(self, name: str) -> str:
        return _plain(name) if self.names[self._indices[_plain(name)]] == name else f"={name}"


def _unlike_labels() -> UserError:
    return UserError("The models of an ensemble need the same labels, and these have not. Pass others.")


def require_distinct(names: Sequence[str], fold: bool = True) -> None:
    counts = Counter(map(_plain, names) if fold else names)
    if repeated := [name for name in names if counts[_plain(name) if fold else name] > 1]:
        raise UserError(f"finetune.labels names `{repeated[0]}` twice. List each label once.")


def read_label_names(settings: Mapping[str, Any], outputs: int | None) -> tuple[str, ...]:
    """From a Hugging Face config.json. The head's size wins over the number of names."""
    names = settings.get("id2label") or {}
    listed = [str(names.get(str(n), f"LABEL_{n}")) for n in range(len(names) if outputs is None else outputs)]
    first = {name: index for index, name in reversed(list(enumerate(listed)))}
    if repeated := [name for index, name in enumerate(listed) if first[name] != index]:
        log.warning(f"The model has several labels called `{repeated[0]}`. The later ones get their number after it.")
    return tuple(name if first[name] == index else f"{name} ({index})" for index, name in enumerate(listed))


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
    label = unicodedata.normalize("NFKC", label).strip().casefold().removeprefix(FASTTEXT_PREFIX)
    return label.removesuffix(".0") if is_number(label) else label


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
