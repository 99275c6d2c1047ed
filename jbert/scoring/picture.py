"""A picture of the similarities that BERTScore matches tokens by."""

from typing import TYPE_CHECKING

import numpy as np

from jbert.errors import UserError
from jbert.scoring.best_layers import chosen_layer
from jbert.scoring.model import ScoringModel, encode
from jbert.scoring.texts import checked_texts

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_TOKENS, _MOST_WITH_FIGURES = 150, 30
_INCHES_FOR_A_TOKEN = 0.36


def similarity_picture(candidate: str, reference: str, model: ScoringModel, layer: int | None) -> "Figure":
    from matplotlib.patches import Rectangle

    from jbert.pictures import Picture

    texts = checked_texts([candidate, reference], "texts")
    layer = chosen_layer(model, layer)
    rows, columns = (
        [text[start:end].strip() for start, end in offsets]
        for text, (_, offsets) in zip(texts, model.tokenizer.ids_and_offsets(texts), strict=True)
    )
    if not rows or not columns or max(len(rows), len(columns)) > _MOST_TOKENS:
        raise UserError(
            f"The texts have {len(rows):,} and {len(columns):,} pieces, and a picture shows 1 to {_MOST_TOKENS}. "
            "Choose another pair."
        )
    row_vectors, column_vectors = (text.vectors[0, 1:-1] for text in encode(model, texts, [layer]))
    cosines = row_vectors @ column_vectors.T

    size = 3 + _INCHES_FOR_A_TOKEN * len(columns), 2 + _INCHES_FOR_A_TOKEN * len(rows)
    figure = Picture(figsize=size, layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(cosines, cmap="Blues", vmin=min(cosines.min(), 0), vmax=1, aspect="auto")
    figure.colorbar(image, label=f"cosine at layer {layer}")
    axes.set_xticks(range(len(columns)), columns, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_yticks(range(len(rows)), rows, parse_math=False)
    axes.set(xlabel="reference", ylabel="candidate")
    axes.set_title(model.name, parse_math=False, fontsize=9)
    is_best = (cosines == cosines.max(0)) | (cosines == cosines.max(1, keepdims=True))
    for row, column in np.argwhere(is_best):
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, edgecolor="darkorange", linewidth=1.5))
    if max(cosines.shape) <= _MOST_WITH_FIGURES:
        for (row, column), cosine in np.ndenumerate(cosines):
            colour = "white" if cosine > 0.6 else "black"
            axes.text(column, row, f"{cosine:.2f}", ha="center", va="center", fontsize=7, color=colour, in_layout=False)
    return figure
