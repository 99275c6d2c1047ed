"""Generate for the sources of some pairs, and score the texts against their targets."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jbert.config import FieldConfig
from jbert.config.directions import parse_directions
from jbert.data.labelled.splits import one_split
from jbert.data.parallel.files import by_direction
from jbert.data.parallel.pairs import Pairs
from jbert.data.sources.file import SourceFile
from jbert.inference.generate import Generator
from jbert.inference.generation_settings import Request
from jbert.inference.placed import PlacedModel
from jbert.scoring.generated import generated_metrics, main_scores
from jbert.tasks.base.pair_data import scorable


def pair_scores(
    model: PlacedModel,
    files: Sequence[SourceFile],
    config: FieldConfig,
    directions: Sequence[str],
    request: Request,
    resamples: int = 0,
) -> dict[str, Any]:
    """In the model's own directions, unless others are given. The overall metrics are the means over them."""
    inputs, found, count = model.weights.inputs, {}, 0
    intervals: dict[str, dict[str, Any]] = {}
    for own in by_direction(one_split(files), parse_directions(directions or inputs.get("directions", ()))):
        pairs, language = scorable(own, list(Pairs(own, config, inputs))), own.direction and own.direction.target
        # A prefix that the user gives to a published model takes the place of the one that asks for a language.
        is_chosen = inputs.get("languages") and (request.prefix is None or "directions" in inputs)
        generate = Generator(model, request._replace(to=language) if is_chosen else request)
        texts = generate([(pair.place, pair.source) for pair in pairs])
        with_rouge = not (language or inputs.get("translates"))
        metrics = generated_metrics(texts, [pair.targets for pair in pairs], language, with_rouge)
        found[own.name] = main_scores(metrics)
        if resamples and len(pairs) > 1:
            intervals[own.name] = main_scores(each.intervals(resamples) for each in metrics)
        count += len(pairs)
    overall = {name: float(np.mean([own[name] for own in found.values()])) for name in next(iter(found.values()))}

    def by_name(values: dict[str, dict[str, Any]]) -> dict[str, Any]:
        return {
            f"{direction}/{name}" if len(found) > 1 else name: value
            for direction, own in values.items()
            for name, value in own.items()
        }

    return overall | {"examples": count} | by_name(found) | ({"intervals": by_name(intervals)} if intervals else {})
