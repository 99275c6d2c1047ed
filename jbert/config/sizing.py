"""The values that a config can take from a model's width and depth. docs/recipe.md lists the rules.

A run's command gives its values again by these rules when it resumes, so a released rule must stay as it is.
"""

import math
from collections.abc import Collection
from typing import Any

from ml_collections import ConfigDict, FieldReference

from jbert.config.values import nearest_divisor

BY_SIZE = "by_size"  # set a key to this to have its rule choose the value


def by_size(width: int, depth: int) -> dict[str, Any]:
    tokens = max(_power_of_two(262_144 * (depth * width**2 / (22 * 768**2)) ** 0.8), 1_024)  # in a step
    length, window = min(max(_power_of_two(width), 128), 512), max(_power_of_two(width / 32), 4)
    return {
        # Rotary positions need heads of an even size.
        "model.heads": nearest_divisor(max(width // 2, 1), round(width / 64)),
        "model.feed_forward": 3 * width // 2,
        "model.init_std": _rounded(width**-0.5),
        "model.windows": (window,) * (depth // 2) + (0,) * (depth - depth // 2),
        "vocab.size": min(max(_power_of_two(32_768 * (width / 768) ** 1.5), 2_048), 32_768),
        "optimizer.learning_rate": _rounded(0.15 / math.sqrt(width * depth)),
        "train.seq_len": length // 4,
        "train.batch_size": 4 * tokens // length,
        "train.long_seq_len": length,
        "train.long_batch_size": tokens // length,
    }


def _power_of_two(at_most: float) -> int:
    return int(2 ** math.floor(math.log2(at_most)))


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


SIZED_KEYS = tuple(by_size(64, 1))


def keys_sized_by_source(sized: Collection[str]) -> list[str]:
    """Return those of the keys that follow a source model's size. That model brings its own shape and vocabulary."""
    return [key for key in sized if not key.startswith(("model.", "vocab."))]


class SizedValue(FieldReference):
    """A `ConfigDict` value that follows its rule for the model's current size, until it is assigned."""

    def __init__(self, model: ConfigDict, key: str) -> None:
        super().__init__(0, object)
        # The section holds this value, so keeping the section would make a cycle, which ConfigDict cannot copy.
        self._size: tuple[FieldReference, ...] = model.get_ref("hidden"), model.get_ref("layers")
        self._key = key

    def follows(self, model: Any) -> bool:
        fields = dict(model.items(preserve_field_references=True)) if isinstance(model, ConfigDict) else {}
        return bool(self._size) and fields.get("hidden") is self._size[0]

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(value, type_safe=False)
        self._size = ()

    def get(self) -> Any:
        return by_size(*(int(size.get()) for size in self._size))[self._key] if self._size else super().get()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)  # the base class restores only its own attributes
