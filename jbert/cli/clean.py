"""Turn a crawl into a corpus: keep a language, and drop boilerplate, repetition, near duplicates and benchmarks."""

import argparse
import json
import os
from collections import Counter
from typing import Any

from jbert.cli.flags import add_corpus_flags, add_worker_flags, input_paths, pool_of, positive, read_config
from jbert.config.convert import as_list
from jbert.data.sources.find import find_files
from jbert.data.sources.splits import training_text
from jbert.errors import UserError, check_extra
from jbert.progress import grid, table
from jbert.storage.files import to_path

_SHOWN_LANGUAGES = 8


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_corpus_flags(parser)
    parser.add_argument(
        "--language", type=as_list, default=[], metavar="CODES", help="to keep, such as sw; default: all"
    )
    parser.add_argument(
        "--min-confidence",
        type=float,
        default=0.0,
        metavar="SHARE",
        help="in a document's language, from 0 to 1; default: 0",
    )
    parser.add_argument(
        "--exclude", nargs="+", action="extend", default=[], metavar="FILES", help="drop documents that quote these"
    )
    parser.add_argument("--min-words", type=positive, default=5, metavar="N", help="default: %(default)s")
    parser.add_argument("--mask-addresses", action="store_true", help="replace e-mail and IP addresses")
    parser.add_argument("--without", type=as_list, default=[], metavar="RULES", help="as the report names them")
    add_worker_flags(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(flags: argparse.Namespace) -> None:
    check_extra("langcodes", "clean", "`jbert clean`")
    from jbert.data.cleaning.clean import SAMPLES, clean
    from jbert.data.cleaning.duplicates import read_quotations
    from jbert.data.cleaning.language import Language, has_identifier, parse_language
    from jbert.data.cleaning.report import RULES
    from jbert.data.cleaning.stages import Settings

    if unknown := set(flags.without) - set(RULES):
        raise UserError(f"There is no rule {min(unknown)}. Choose from: {', '.join(RULES)}.")
    if not 0 <= flags.min_confidence < 1:
        raise UserError(f"--min-confidence is {flags.min_confidence:g}. Pass a share from 0 to below 1, such as 0.8.")
    if flags.min_confidence:
        check_extra("pycld2", "clean", "--min-confidence")
    is_asked = {"language": bool(flags.language or flags.min_confidence), "excluded": bool(flags.exclude)}
    rules = tuple(rule for rule in RULES if rule not in flags.without and is_asked.get(rule, True))
    output, languages = to_path(flags.output), list(map(parse_language, flags.language)) or [Language()]
    inside = os.path.join(os.path.abspath(output), "")  # when it is run again, the input may contain the output
    skipped, reading = Counter[str](), read_config(flags)
    files = [
        file for file in find_files(input_paths(flags), skipped) if not os.path.abspath(file.path).startswith(inside)
    ]
    if not files:
        raise UserError(f"All of the input lies in {output}. Pass another --output.")
    excluded = [path for entry in flags.exclude for path in as_list(entry)] if "excluded" in rules else []
    quotations = read_quotations(find_files(excluded), reading)
    settings = Settings(
        reading,
        rules,
        languages,
        has_identifier(),
        flags.min_confidence,
        flags.min_words,
        quotations,
        flags.mask_addresses,
    )
    report = clean(training_text(files)[0], output, settings, pool_of(flags), skipped)
    print(json.dumps(report) if flags.json else _as_text(report, str(output / SAMPLES)))


def _as_text(report: dict[str, Any], samples: str) -> str:
    from jbert.data.cleaning.report import LINE_RULES

    def row(name: str, documents: int, characters: int) -> list[str]:
        return [name, f"{documents:,}", f"{characters:,}", f"{characters / report['characters']:.1%}"]

    counts = [
        ["", "documents", "characters", "share"],
        row("read", report["documents"], report["characters"]),
        *(
            row(f"  {rule} (lines)" if rule in LINE_RULES else f"  {rule}", **dropped)
            for rule, dropped in report["dropped"].items()
        ),
        row("kept", report["kept_documents"], report["kept_characters"]),
    ]
    languages = [f"{code} ({count:,})" for code, count in report["languages"].items()]
    more = f" and {len(languages) - _SHOWN_LANGUAGES} more" if len(languages) > _SHOWN_LANGUAGES else ""
    notes = [
        ("languages", ", ".join(languages[:_SHOWN_LANGUAGES]) + more or "not identified"),
        *(("masked", f"{kind} ({count:,})") for kind, count in report["masked"].items()),
        *(("skipped", f"{reason} ({count:,})") for reason, count in report["skipped"].items()),
        *(("notice", notice) for notice in report["notices"]),
        ("samples", samples),
    ]
    return f"{grid(counts)}\n\n{table(notes)}"
