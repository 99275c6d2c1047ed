"""`VariantLayer` under the name and the order of arguments that `jbert.runs.kernel_trials` uses."""

from typing import Any

from jbert.models.variant_layer import VariantLayer


class Block(VariantLayer):
    def __call__(self, hidden: Any, mask: Any, positions: Any, key: Any) -> Any:  # type: ignore[override]
        return super().__call__(hidden, mask, key, positions=positions)
