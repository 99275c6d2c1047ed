"""Scores for one class, several classes or a number per example."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike


class ClassRow(NamedTuple):
    """One class's precision, recall, F1 and support."""

    name: str
    precision: float
    recall: float
    f1: float
    support: int


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0


def row_from_counts(name: str, right: int, predicted: int, true: int) -> ClassRow:
    return ClassRow(name, ratio(right, predicted), ratio(right, true), ratio(2 * right, predicted + true), int(true))


def confusion(truth: ArrayLike, predicted: ArrayLike, classes: int) -> np.ndarray:
    """Return the counts, with a row for each true class and a column for each predicted one."""
    cells = np.ravel_multi_index(_alike(truth, predicted, np.int64), (classes, classes))
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def _class_counts(truth: ArrayLike, predicted: ArrayLike, classes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return how often each class is rightly predicted, predicted, and true."""
    true, chosen = _alike(truth, predicted, np.int64)
    right, chosen, true = (np.bincount(labels, minlength=classes) for labels in (true[true == chosen], chosen, true))
    return right, chosen, true


def class_rows(truth: ArrayLike, predicted: ArrayLike, names: Sequence[str]) -> list[ClassRow]:
    """Return a row for each name, from class numbers or from boolean [examples, classes] arrays."""
    if np.ndim(truth) == 2:
        true, chosen = _alike(truth, predicted, bool)
        counts = (true & chosen).sum(0), chosen.sum(0), true.sum(0)
    else:
        counts = _class_counts(truth, predicted, len(names))
    return [row_from_counts(*entry) for entry in zip(names, *counts, strict=True)]


def class_scores(
    truth: ArrayLike, predicted: ArrayLike, names: Sequence[str], positive: int | None = None
) -> dict[str, float]:
    """Return accuracy, F1 and Matthews' correlation.

    F1 is the positive class's, or else the mean over the classes that are true or predicted at least once.
    """
    right, chosen, true = (counts.astype(np.float64) for counts in _class_counts(truth, predicted, len(names)))
    total = true.sum()
    f1 = 2 * right / np.maximum(chosen + true, 1)
    spread = math.sqrt((total**2 - true @ true) * (total**2 - chosen @ chosen))
    return {
        "accuracy": ratio(right.sum(), total),
        "f1": ratio(f1.sum(), int(np.count_nonzero(true + chosen))) if positive is None else float(f1[positive]),
        "matthews": ratio(right.sum() * total - true @ chosen, spread),
    }


def multi_label_scores(truth: ArrayLike, predicted: ArrayLike) -> dict[str, float]:
    """Return the share of examples whose whole set of labels is right, and F1 over every decision."""
    true, chosen = _alike(truth, predicted, bool)
    return {
        "accuracy": ratio(np.sum((true == chosen).all(-1)), len(true)),
        "f1": ratio(2 * (true & chosen).sum(), true.sum() + chosen.sum()),
    }


def number_scores(truth: ArrayLike, predicted: ArrayLike) -> dict[str, float]:
    """Return Pearson's and Spearman's correlations, or 0 for constant or non-finite values, which have none."""
    from scipy.stats import rankdata  # takes a second to import

    sides = _alike(truth, predicted, np.float64)
    if not all(side.size and np.isfinite(side).all() and np.ptp(side) for side in sides):
        return {"pearson": 0.0, "spearman": 0.0}
    return {"pearson": _correlation(*sides), "spearman": _correlation(*map(rankdata, sides))}


def _correlation(*sides: np.ndarray) -> float:
    return float(np.corrcoef([(side - side.min()) / np.ptp(side) for side in sides])[0, 1])  # no square overflows


def _alike(truth: ArrayLike, predicted: ArrayLike, dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    true, chosen = np.asarray(truth).astype(dtype), np.asarray(predicted).astype(dtype)
    if true.shape != chosen.shape:
        raise ValueError(f"The truth has shape {true.shape} and the predictions have {chosen.shape}.")
    return true, chosen
