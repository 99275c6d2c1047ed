"""Generate for the sources of some pairs, and score the texts against their targets."""

from collections.abc import Sequence
from typing import Any

from jbert.config import FieldConfig
from jbert.config.directions import parse_directions
from jbert.data.parallel.files import by_direction
from jbert.data.parallel.pairs import Pairs, scorable
from jbert.data.sources.file import SourceFile
from jbert.data.sources.splits import one_split
from jbert.inference.generate import Generator
from jbert.inference.generation_settings import Request
from jbert.inference.placed import PlacedModel
from jbert.scoring.generated import generated_metrics, main_scores
from jbert.training.held_out import combine_sets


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
    report: dict[str, Any] = {**combine_sets(found, dict.fromkeys(found, 1)), "examples": count}
    for direction, by_metric in intervals.items():
        prefix = f"{direction}/" if len(found) > 1 else ""
        report.setdefault("intervals", {}).update({prefix + name: ends for name, ends in by_metric.items()})
    return report
