"""How a model makes one vector of a text."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jbert.errors import UserError

POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
QUERY, DOCUMENT = "query", "document"


class Recipe(NamedTuple):
    """The steps from a text to its vector, in the order and under the names that sentence-transformers has."""

    max_length: int
    prompts: Mapping[str, str] = {}  # by role
    default_role: str | None = None
    lower_case: bool = False
    pooling: tuple[str, ...] = ("mean",)  # several are concatenated
    include_prompt: bool = True  # whether the prompt's tokens are pooled
    dense: tuple[tuple[int, str], ...] = ()  # each layer's size and activation
    normalize: bool = False
    size: int | None = None  # the width to which the final vector is cut
    similarity: str = "cosine"
    unsupported: str | None = None  # a step that jbert cannot follow

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Recipe":
        recipe = cls(**values)
        return recipe._replace(pooling=tuple(recipe.pooling), dense=tuple((size, name) for size, name in recipe.dense))

    def widths(self, hidden: int) -> list[int]:
        """Return the vector's width after the pooling, and after each dense layer."""
        return [hidden * len(self.pooling), *(size for size, _ in self.dense)]

    def width(self, hidden: int) -> int:
        last = self.widths(hidden)[-1]
        return min(self.size or last, last)

    def prompt(self, role: str | None) -> str:
        roles = {QUERY: "", DOCUMENT: "", **self.prompts}
        if role is not None and role not in roles:
            raise UserError(f"The model has no role {role!r}. Choose from: {', '.join(roles)}.")
        return roles.get(role or self.default_role or "", "")

    def followed(self, model: str) -> "Recipe":
        """Return this recipe, or refuse the model if the recipe has a step that jbert lacks."""
        if self.unsupported:
            raise UserError(
                f"{model} makes its vectors with {self.unsupported}, which jbert lacks. Pass another model."
            )
        return self
