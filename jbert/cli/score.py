"""Score generated text against references, with BERT and without."""

from __future__ import annotations

import argparse
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jbert.cli.flags import add_decimal_flag, add_field_flags, add_precision_flag, add_resamples_flag, count, positive
from jbert.cli.score_table import as_text
from jbert.config import ReadConfig
from jbert.config.convert import as_list
from jbert.data.sources.file import SourceFile
from jbert.data.sources.find import find_files
from jbert.errors import UserError, check_extra
from jbert.storage.files import new_output, to_path
from jbert.storage.outputs import output_file, write_records

if TYPE_CHECKING:
    from jbert.data.labelled.segments import Segments

log = logging.getLogger(__name__)

_PICTURES = (".png", ".svg", ".pdf")


def add_flags(parser: argparse.ArgumentParser) -> None:
    several: dict[str, Any] = dict(nargs="+", action="extend")
    switch: dict[str, Any] = dict(action="store_const", const=True)
    parser.add_argument(
        "--metric",
        required=True,
        metavar="NAME",
        help="any of: words, bleu, chrf, rouge, meteor, cider, bertscore, moverscore, perplexity, pseudo-perplexity",
        **several,
    )
    parser.add_argument(
        "--candidates", required=True, metavar="FILE", help="for each system, a text on each line or a table", **several
    )
    parser.add_argument("--references", metavar="FILE", help="the same; several files give several each", **several)
    parser.add_argument("--model", help="a work directory, a Hugging Face folder or a hub name")
    add_precision_flag(parser)
    parser.add_argument("--json", action="store_true", help="print the metrics as JSON")
    parser.add_argument("--output", metavar="FILE", help="each segment's scores: .csv, .tsv, .jsonl or .json")

    comparing = parser.add_argument_group("comparing")
    comparing.add_argument("--human", metavar="FILE", help="for each system, ratings to correlate with", **several)
    add_resamples_flag(comparing)
    bert = parser.add_argument_group("bertscore")
    bert.add_argument("--layer", type=int, metavar="N", help="default: the best that is known for the model")
    bert.add_argument("--idf", help="weigh pieces by how rare they are among the references", **switch)
    bert.add_argument("--baseline", metavar="PATH", help="a corpus; its unrelated sentences will score 0", **several)
    bert.add_argument("--picture", metavar="FILE", help="one pair's similarities: .png, .svg or .pdf")
    bert.add_argument("--segment", type=positive, metavar="N", help="the pair to draw; default: 1")
    classic = parser.add_argument_group("the classic metrics")
    classic.add_argument("--tokenize", metavar="NAME", help="none, 13a, intl, zh or char; default: each library's own")
    classic.add_argument("--lowercase", help="ignore case, as rouge and meteor always do", **switch)
    classic.add_argument("--smooth", metavar="NAME", help="bleu: exp, the default, none, floor or add-k")
    classic.add_argument("--brevity", metavar="NAME", help="bleu's penalty: exponential, the default, or linear")
    classic.add_argument("--word-order", type=count, metavar="N", help="chrf: 2 gives chrF++; default: 0")
    classic.add_argument("--stem", help="rouge: match Porter stems", **switch)
    classic.add_argument("--stages", type=_names, metavar="NAMES", help="meteor; default: exact,stem,synonym")
    classic.add_argument("--wordnet", metavar="DIR", help="meteor; default: NLTK's copy, or the system's")
    add_decimal_flag(add_field_flags(parser, "candidate-field", "reference-field", "human-field", "id-field"))


def _names(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def run(flags: argparse.Namespace) -> None:
    from jbert.data.labelled.segments import corpus_sentences
    from jbert.scoring import systems as scoring

    names = list(dict.fromkeys(_names(" ".join(flags.metric))))
    options = _options(flags, names)
    if "moverscore" in names:
        check_extra("ot", "metrics", "MoverScore")
    output = output_file(flags.output, (".csv", ".tsv", ".jsonl", ".json")) if flags.output else None
    picture = _picture_file(flags, names)
    systems, segments = _read(flags)
    if (flags.segment or 1) > len(segments.systems[0]):
        raise UserError(f"There is no segment {flags.segment}. Choose from 1 to {len(segments.systems[0]):,}.")
    if "baseline" in options:
        config = ReadConfig(encoding=flags.encoding, text_field=flags.text_field)
        options["baseline"] = corpus_sentences(_files(flags.baseline), config)
    if "model" in options:
        from jbert.inference.likelihood import LoadedScoringModel
        from jbert.inference.placed import PlacedModel
        from jbert.loading.sources import load_weights

        options["model"] = LoadedScoringModel(PlacedModel(load_weights(flags.model), flags.precision))

    results = scoring.score_systems(names, segments, options)
    reports = list(scoring.reports(results, systems, segments.ratings, flags.resamples))
    if flags.json:
        print(json.dumps(reports if len(reports) > 1 else reports[0]))
    else:
        print(as_text(reports, {name: list(by_system[0].scores) for name, by_system in results.items()}))
    if output:
        log.info(
            f"Wrote {write_records(output, scoring.segment_records(results, systems, segments)):,} rows to {output}."
        )
    if picture:
        layer = results["bertscore"][0].scores.settings["layer"]
        _draw(picture, segments, (flags.segment or 1) - 1, options["model"], layer)


def _options(flags: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    from jbert.scoring.systems import METRICS

    for name in names or [""]:
        if name not in METRICS:
            raise UserError(f"There is no metric `{name}`. Choose from: {', '.join(METRICS)}.")
        if "model" in METRICS[name].options and not flags.model:
            example = "openai-community/gpt2" if name == "perplexity" else "google-bert/bert-base-uncased"
            raise UserError(f"{name} needs a model. Pass one, such as --model={example}.")
        if METRICS[name].needs_references and not flags.references:
            raise UserError(f"{name} needs references. Pass them as --references=FILE.")
    values = {option: vars(flags)[option] for metric in METRICS.values() for option in metric.options}
    heeded = {option for name in names for option in METRICS[name].options}
    for option, value in values.items():
        if value is not None and option not in heeded:
            log.warning(f"--{option.replace('_', '-')} has no effect on {', '.join(names)}.")
    if flags.precision and "model" not in heeded:
        log.warning(f"--precision has no effect on {', '.join(names)}.")
    return {option: value for option, value in values.items() if value is not None and option in heeded}


def _picture_file(flags: argparse.Namespace, names: Sequence[str]) -> Path | None:
    if not flags.picture and not flags.segment:
        return None
    if not flags.picture or "bertscore" not in names:
        raise UserError("A picture shows what BERTScore matches. Pass --metric=bertscore and --picture=FILE.")
    path = to_path(flags.picture)
    if path.suffix not in _PICTURES or path.exists():
        raise UserError(f"--picture cannot be {path}. Name a new file that ends in one of: {', '.join(_PICTURES)}.")
    return path


def _files(patterns: Sequence[str] | None) -> list[SourceFile]:
    return [file for entry in patterns or () for pattern in as_list(entry) for file in find_files([pattern])]


def _read(flags: argparse.Namespace) -> tuple[list[str], Segments]:
    from jbert.data.labelled.segments import Column, read_segments

    def columns(kind: str, patterns: Sequence[str] | None, field: str | None) -> list[Column]:
        return [Column(kind, file, field, flags.encoding, flags.id_field) for file in _files(patterns)]

    candidates = columns("candidate", flags.candidates, flags.candidate_field or flags.text_field)
    references = columns("reference", flags.references, flags.reference_field or flags.text_field)
    ratings = columns("human", flags.human, flags.human_field)
    if ratings and len(ratings) != len(candidates):
        raise UserError(
            f"There are {len(candidates)} file(s) of candidates and {len(ratings)} of ratings. "
            "Pass --human one for each, in the same order."
        )
    return [column.file.path for column in candidates], read_segments(candidates, references, ratings, flags.decimal)


def _draw(path: Path, segments: Segments, place: int, model: Any, layer: int) -> None:
    from jbert.scoring.bertscore import draw_similarities

    reference = next(filter(str.strip, segments.references[place]), "")
    figure = draw_similarities(segments.systems[0][place], reference, model, layer)
    with new_output(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=120)
    log.info(f"Drew segment {place + 1:,} in {path}.")
