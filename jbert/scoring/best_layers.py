"""Which layer BERTScore reads."""

import logging
import re

import numpy as np

from jbert.errors import UserError
from jbert.scoring.model import ScoringModel

log = logging.getLogger(__name__)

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
