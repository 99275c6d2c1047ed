"""Translation directions, such as en-de."""

from collections.abc import Sequence
from typing import NamedTuple

from jbert.errors import UserError


class Direction(NamedTuple):
    """Two language codes, as the user's files spell them."""

    source: str
    target: str

    def __str__(self) -> str:
        return (":" if "-" in self.source + self.target else "-").join(self)


def parse_directions(names: Sequence[str]) -> list[Direction]:
    directions = []
    for name in names:
        codes = name.split(":" if ":" in name else "-")
        if len(codes) != 2 or codes[0] == codes[1] or not all(code.replace("-", "_").isidentifier() for code in codes):
            raise UserError(
                f"`{name}` is no direction. Write two different languages as en-de, or as en:pt-BR if one has a hyphen."
            )
        if Direction(*codes) in directions:
            raise UserError(f"The direction {name} is named twice. Name it once.")
        directions.append(Direction(*codes))
    return directions
