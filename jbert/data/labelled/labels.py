"""Read a column of labels, find a model's labels by name, and average the probabilities that models give them."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbert.data.checks.labels import FASTTEXT_PREFIX, Label, Vector, bit_of, split_labels
from jbert.data.labelled.values import list_of, written
from jbert.errors import UserError

log = logging.getLogger(__name__)

Cell = tuple[str, Label]  # a place, and what stands there

_SHOWN_COUNTS = 30
_BARE_VECTOR = re.compile(r"[01]([ ,;|]+[01]){2,}|[01][ ;|]+[01]")
_BRACKETED = re.compile(r"[\[{(](.*)[\]})]", re.DOTALL)
_WITH_COMMA = re.compile(r"\[.*,.*\]")


class Probabilities(NamedTuple):
    """One model's probabilities, along the last axis and in the order of its labels."""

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
        """Average several models' `Probabilities`, in the order of this model's labels."""
        if not all(isinstance(output, Probabilities) for output in outputs):
            raise _unlike_labels()
        return np.mean([values[..., self._order_in(labels)] for labels, values in outputs], axis=0)

    def _order_in(self, other: "Labels") -> np.ndarray | slice:
        if other not in self._orders:
            indices = {other._key(name): index for index, name in enumerate(other.names)}
            if indices.keys() != set(map(self._key, self.names)):
                raise _unlike_labels()
            self._orders[other] = np.array([indices[self._key(name)] for name in self.names])
        return self._orders[other]

    def settings(self) -> dict[str, Any]:
        """Return the labels' entries for a Hugging Face config.json."""
        return {"id2label": dict(enumerate(self.names)), "label2id": {name: n for n, name in enumerate(self.names)}}

    def describe(self, class_weights: Sequence[str] = ()) -> str:
        weighted = f"; weighted {', '.join(class_weights[:12])}" if class_weights else ""
        return f"{len(self.names)} label(s): {', '.join(self.names[:12])}{weighted}"

    def counts(self, indices: Sequence[int]) -> str:
        """Describe how often each label is used: all of a few, and of many the commonest and the rarest."""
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
    """Read the labels from a Hugging Face config.json. The head's size wins over the number of names."""
    names = settings.get("id2label") or {}
    listed = [str(names.get(str(n), f"LABEL_{n}")) for n in range(len(names) if outputs is None else outputs)]
    first = {name: index for index, name in reversed(list(enumerate(listed)))}
    if repeated := [name for index, name in enumerate(listed) if first[name] != index]:
        log.warning(f"The model has several labels called `{repeated[0]}`. The later ones get their number after it.")
    return tuple(name if first[name] == index else f"{name} ({index})" for index, name in enumerate(listed))


def labels_seen(seen: Sequence[str], fold: bool = True) -> tuple[str, ...]:
    """Return the distinct labels in a natural order, each in its first spelling."""
    spellings = {_plain(label) if fold else label: label for label in reversed(seen)}
    names = sorted(spellings.values(), key=lambda name: (float(name) if is_number(name) else np.inf, name))
    if len(names) < 2:
        raise UserError(f"The training examples have {len(names)} label(s). Pass examples of at least two.")
    return tuple(names)


def read_labels(cells: Sequence[Cell]) -> list[Label]:
    """Return the labels, with printed lists, fastText's labels and 0/1 vectors made into sets of labels."""
    texts = [label for _, label in cells if isinstance(label, str)]
    labels: list[Label]
    if texts and all(text.startswith(FASTTEXT_PREFIX) for text in texts):
        sets = [_fasttext_labels(label) for _, label in cells]
        return [names[0] for names in sets] if all(len(names) == 1 for names in sets) else list(sets)
    if len(texts) == len(cells) and all(map(_BARE_VECTOR.fullmatch, texts)) and len(set(map(len, texts))) == 1:
        labels = [tuple(re.findall("[01]", text)) for text in texts]
    else:
        # Without quotes, `[spam]` may be a class's name, and only a comma shows that these are lists.
        are_bare_lists = all(map(_BRACKETED.fullmatch, texts)) and any(map(_WITH_COMMA.fullmatch, texts))
        labels = [_as_set(label, are_bare_lists) for _, label in cells]
    return _vectors_read([(place, label) for (place, _), label in zip(cells, labels, strict=True)])


def _fasttext_labels(label: Label) -> tuple[str, ...]:
    parts = label.split(FASTTEXT_PREFIX) if isinstance(label, str) else label
    return tuple(filter(None, (part.strip(" \t,") for part in parts)))


def _as_set(label: Label, are_bare_lists: bool) -> Label:
    if not isinstance(label, str):
        return label
    if (listed := list_of(label)) is not None and not any(isinstance(entry, list | dict) for entry in listed):
        return tuple((written(entry) or "").strip() for entry in listed)
    return tuple(split_labels(label[1:-1])) if are_bare_lists else label


def _vectors_read(cells: Sequence[Cell]) -> list[Label]:
    sets = [(place, label) for place, label in cells if isinstance(label, tuple)]
    values = {value for _, label in sets for value in label}
    widths = Counter(len(label) for _, label in sets)
    repeating = next(((place, label) for place, label in sets if len(set(label)) < len(label)), None)
    if values and all(bit_of(value) is not None for value in values) and (repeating or min(widths) > 1):
        width = widths.most_common(1)[0][0]
        for place, label in cells:
            if isinstance(label, str) or len(label) != width:
                raise UserError(f"{place}: the labels are 0/1 vectors of {width}, and this one is not. Mend it.")
        return [Vector.of([bool(bit_of(value)) for value in label]) for _, label in cells]
    if len(widths) == 1 and min(widths) > 1 and all(re.fullmatch(r"[01]\.?\d*(e-\d+)?", cell) for cell in values):
        raise UserError(
            f"{sets[0][0]}: the labels look like a probability for each class. Give the labels' names, or 0 and 1."
        )
    return [label for _, label in cells]


def is_number(text: str) -> bool:
    try:
        return bool(np.isfinite(float(text)))
    except ValueError:
        return False


def _plain(label: str) -> str:
    """Normalise a label for comparison. A spreadsheet may write the label 1 as 1.0."""
    label = unicodedata.normalize("NFKC", label).strip().casefold().removeprefix(FASTTEXT_PREFIX)
    return label.removesuffix(".0") if is_number(label) else label


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
