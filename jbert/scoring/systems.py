"""Score several systems with several metrics, and say how far the scores can be trusted."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jbert.data.labelled.segments import Segments
from jbert.scoring.bertscore import bertscores, chosen_layer
from jbert.scoring.bleu import bleu, chrf
from jbert.scoring.cider import cider
from jbert.scoring.meteor import meteor
from jbert.scoring.moverscore import moverscores
from jbert.scoring.perplexity import perplexity, pseudo_perplexity
from jbert.scoring.rouge import rouge, words
from jbert.scoring.scores import Scores, checked_ratings
from jbert.scoring.texts import lined_up


class Metric(NamedTuple):
    """One choice of `--metric`."""

    function: Callable[..., Any]
    options: tuple[str, ...]  # the flags that it heeds
    needs_references: bool = True


METRICS = {
    "words": Metric(words, ("tokenize", "lowercase")),
    "bleu": Metric(bleu, ("tokenize", "lowercase", "smooth", "brevity")),
    "chrf": Metric(chrf, ("lowercase", "word_order")),
    "rouge": Metric(rouge, ("tokenize", "stem")),
    "meteor": Metric(meteor, ("tokenize", "stages", "wordnet")),
    "cider": Metric(cider, ("tokenize", "lowercase")),
    "bertscore": Metric(bertscores, ("model", "layer", "idf", "baseline")),
    "moverscore": Metric(moverscores, ("model",)),
    "pseudo-perplexity": Metric(pseudo_perplexity, ("model",), needs_references=False),
    "perplexity": Metric(perplexity, ("model",), needs_references=False),
}


class Result(NamedTuple):
    """One system's scores under one metric."""

    scores: Scores
    layers: Sequence[Scores] = ()  # BERTScore at each layer, if there are ratings to compare them with


def score_systems(names: Sequence[str], segments: Segments, options: Mapping[str, Any]) -> dict[str, list[Result]]:
    """Return each system's result for each metric. The metrics without a model go first, as they fail soonest."""
    for ratings in segments.ratings:
        checked_ratings(ratings, len(segments.systems[0]))
    results = {}
    with _said_once():
        for name in sorted(names, key=list(METRICS).index):
            heeded = {option: options[option] for option in METRICS[name].options if option in options}
            results[name] = _score(name, segments, heeded)
    return {name: results[name] for name in names}


def _score(name: str, segments: Segments, options: dict[str, Any]) -> list[Result]:
    function = METRICS[name].function
    if not METRICS[name].needs_references:
        return [Result(function(texts, **options)) for texts in segments.systems]
    if "model" not in options:
        return [Result(function(texts, segments.references, **options)) for texts in segments.systems]
    # All systems go through the model together, so that what they share is encoded once.
    systems, (groups, *_) = zip(*(lined_up(texts, segments.references) for texts in segments.systems), strict=True)
    model = options["model"]
    if name == "moverscore":
        return list(map(Result, moverscores(systems, groups, model, idf=True)))
    layer = chosen_layer(model, options.get("layer"))
    layers = range(model.layers + 1) if segments.ratings else [layer]
    by_system = bertscores(systems, groups, model, layers, options.get("idf", False), options.get("baseline"))
    return [Result(scores[layer], scores) if segments.ratings else Result(scores[0]) for scores in by_system]


def reports(
    results: Mapping[str, Sequence[Result]], systems: Sequence[str], ratings: Sequence[Sequence[float]], resamples: int
) -> Iterator[dict[str, Any]]:
    """Yield what `--json` prints for each metric and system. A later system is tested against the first."""
    for metric, by_system in results.items():
        for number, (scores, layers) in enumerate(by_system):
            count = len(next(iter(scores.segments.values())))
            report = {"metric": metric, "system": systems[number], "segments": count, **scores}
            if resamples and count > 1:
                report |= {"resamples": resamples, "intervals": scores.intervals(resamples)}
                if number:
                    report |= {"compared_with": systems[0], "p_values": scores.p_values(by_system[0].scores, resamples)}
            if ratings:
                report["correlations"] = scores.correlations(ratings[number])
            if layers:
                report["layers"] = [
                    {"layer": layer, **layer_scores, "correlations": layer_scores.correlations(ratings[number])}
                    for layer, layer_scores in enumerate(layers)
                ]
            yield report | {"settings": scores.settings}


def segment_records(
    results: Mapping[str, Sequence[Result]], systems: Sequence[str], segments: Segments
) -> Iterator[dict[str, Any]]:
    for number, (system, texts) in enumerate(zip(systems, segments.systems, strict=True)):
        columns = {
            f"{metric}_{name}" if name in ("precision", "recall", "f1") else name: values.tolist()
            for metric, by_system in results.items()
            for name, values in by_system[number].scores.segments.items()
        }
        for place, text in enumerate(texts):
            row = {name: values[place] for name, values in columns.items()}
            yield {"system": system, "segment": place + 1, **row, "candidate": text}


@contextlib.contextmanager
def _said_once() -> Iterator[None]:
    """Log each warning once, although every metric looks at the same texts and finds the same faults."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        known = record.getMessage() in said
        said.add(record.getMessage())
        return not known

    loggers = [logging.getLogger(f"jbert.scoring.{name}") for name in ("texts", "model")]
    for logger in loggers:
        logger.addFilter(is_new)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_new)
