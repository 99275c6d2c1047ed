"""BERTScore, which matches each token with the other text's most similar one; its best layers; and a picture of it."""

import bisect
import functools
import hashlib
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jbert.errors import UserError
from jbert.scoring.model import (
    Encoded,
    Pair,
    ScoringModel,
    TokenWeights,
    best_of_references,
    encode,
    measure_pairs,
    pairs_of,
)
from jbert.scoring.rouge import PARTS
from jbert.scoring.scores import Scores
from jbert.scoring.texts import checked_texts, reference_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

Baseline = Iterable[str] | Mapping[str, float]  # a corpus, or the scores that one gave

_BASELINE_TEXTS = 1000
_CELLS_AT_ONCE = 2**24  # two books' similarities would not fit in memory

# What BERTScore's authors found best on WMT's human ratings, by the model's name without its owner.
_BY_LAYER = {
    4: "distilbert-base-uncased-distilled-squad distilbert-base-turkish-cased",
    5: "distilbert-base-uncased distilbert-base-multilingual-cased distilroberta-base",
    7: "longformer-base-4096 roberta-base-openai-detector",
    8: "bert-base-chinese albert-xxlarge-v1 albert-xxlarge-v2 scibert_scivocab_uncased spanbert-base-cased",
    9: "bert-base-uncased bert-base-multilingual-cased bert-base-cased-finetuned-mrpc albert-base-v2 xlm-roberta-base "
    "electra-small-generator electra-base-discriminator scibert_scivocab_cased",
    10: "roberta-base albert-base-v1 electra-base-generator bert-base-turkish-cased finbert",
    11: "electra-small-discriminator",
    13: "albert-xlarge-v2",
    14: "albert-large-v2 electra-large-discriminator longformer-large-4096 longformer-large-4096-finetuned-triviaqa",
    15: "roberta-large-openai-detector",
    16: "albert-xlarge-v1",
    17: "roberta-large albert-large-v1 xlm-roberta-large spanbert-large-cased",
    18: "bert-large-uncased electra-large-generator",
    19: "roberta-large-mnli",
}
# Google's miniatures by depth, at widths of 128, 256, 512 and 768.
_MINIATURES = {
    2: (1, 1, 1, 2),
    4: (3, 3, 3, 3),
    6: (5, 5, 5, 5),
    8: (7, 7, 6, 7),
    10: (8, 8, 9, 8),
    12: (10, 11, 10, 9),
}
BEST_LAYERS = {name: layer for layer, names in _BY_LAYER.items() for name in names.split()} | {
    f"bert_uncased_l-{depth}_h-{width}_a-{width // 64}": layer
    for depth, layers in _MINIATURES.items()
    for width, layer in zip((128, 256, 512, 768), layers, strict=True)
}

_USUAL_DEPTH = 3 / 4
_LAST_NAME = re.compile(r"(?:^|[/\\]|--)([\w.]+(?:-[\w.]+)*)(?:/snapshots/\w+)?[/\\]*$")  # also in the hub's cache

_MOST_TOKENS, _MOST_WITH_FIGURES = 150, 30
_INCHES_FOR_A_TOKEN = 0.36


def bertscores(
    systems: Sequence[Sequence[str]],
    groups: Sequence[Sequence[str]],
    model: ScoringModel,
    layers: Sequence[int],
    idf: bool,
    baseline: Baseline | None,
) -> list[list[Scores]]:
    """Return each system's scores at each layer."""
    weights = TokenWeights(model.tokenizer, groups, idf)
    floors, unrelated = np.zeros((len(layers), len(PARTS))), []
    if isinstance(baseline, Mapping):
        floors += _given_baseline(baseline)
    elif baseline is not None:
        unrelated = _unrelated_pairs(baseline)
    by_pair = measure_pairs(model, [*unrelated, *pairs_of(systems, groups)], layers, functools.partial(_match, weights))
    if unrelated:
        floors = np.mean([by_pair[pair] for pair in unrelated], axis=0)
    if floors.max() > 1 - 1e-6:
        raise UserError("The baseline is 1, which leaves nothing to rescale. Pass a corpus of texts that differ.")

    def settings(layer: int, floor: np.ndarray) -> dict[str, Any]:
        return {
            "metric": "bertscore",
            "references": reference_count(groups),
            "model": model.name,
            "layer": layer,
            "idf": weights.idf,
            "baseline": None if baseline is None else dict(zip(PARTS, floor.tolist(), strict=True)),
        }

    rescaled = ((best_of_references(by_pair, texts, groups) - floors) / (1 - floors) for texts in systems)
    return [
        [Scores(settings(layer, floors[place]), PARTS, table[:, place]) for place, layer in enumerate(layers)]
        for table in rescaled
    ]


def _match(weights: TokenWeights, candidate: Encoded, reference: Encoded) -> np.ndarray:
    """Return [layers, PARTS]. As in bert-score, special tokens weigh nothing, but can be another token's best match."""
    layers, count, _ = reference.vectors.shape
    if not len(candidate.ids) or not len(reference.ids):
        return np.zeros((layers, len(PARTS)))
    rows, columns, step = [], np.full((layers, count), -1.0), max(_CELLS_AT_ONCE // (layers * count), 1)
    for first in range(0, candidate.vectors.shape[1], step):
        cosines = candidate.vectors[:, first : first + step] @ reference.vectors.mT
        rows.append(cosines.max(2))
        columns = np.maximum(columns, cosines.max(1))
    precision = np.minimum(np.hstack(rows)[:, 1:-1] @ weights.shares(candidate.ids), 1)
    recall = np.minimum(columns[:, 1:-1] @ weights.shares(reference.ids), 1)
    product = precision * recall
    f1 = np.divide(2 * product, precision + recall, out=np.zeros(layers), where=product > 0)
    return np.column_stack([precision, recall, f1])


def _given_baseline(baseline: Mapping[str, float]) -> list[float]:
    if not all(isinstance(baseline.get(part), float | int | np.floating) for part in PARTS):
        raise UserError(f"The baseline {baseline} lacks a number. Give one for each of: {', '.join(PARTS)}.")
    return [baseline[part] for part in PARTS]


def _unrelated_pairs(corpus: Iterable[str]) -> list[Pair]:
    """Pair up the texts with the smallest hashes, a sample that the corpus's order and repeats do not change."""
    sample: list[tuple[bytes, str]] = []
    for text in [corpus] if isinstance(corpus, str) else corpus:
        entry = hashlib.blake2b(text.strip().encode(), digest_size=8).digest(), text.strip()
        place = bisect.bisect_left(sample, entry)
        if entry[1] and sample[place : place + 1] != [entry]:
            sample.insert(place, entry)
            del sample[_BASELINE_TEXTS:]
    if len(sample) < 2:
        raise UserError(f"The baseline has {len(sample)} distinct text(s). Pass the sentences of a corpus.")
    return [(sample[place - 1][1], text) for place, (_, text) in enumerate(sample)]


def chosen_layer(model: ScoringModel, layer: int | None) -> int:
    if layer is None:
        name = _LAST_NAME.search(model.name.lower())
        layer = BEST_LAYERS.get(name[1]) if name else None
        if layer is None or layer > model.layers:
            layer = round(_USUAL_DEPTH * model.layers)
            log.warning(
                f"No best layer is known for {model.name}, so layer {layer} of {model.layers} is used. "
                "Set `layer`; human ratings show which is best."
            )
    if not isinstance(layer, int | np.integer) or not -model.layers - 1 <= layer <= model.layers:
        raise UserError(
            f"The model has no layer {layer}. Choose from 0, the embeddings, to {model.layers}, or count back from -1."
        )
    return int(layer) % (model.layers + 1)


def draw_similarities(candidate: str, reference: str, model: ScoringModel, layer: int | None) -> "Figure":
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
