"""Continue each text of a file with a decoder, or translate or summarise it with an encoder-decoder."""

import argparse
import re

from jbert.cli.flags import (
    add_field_flags,
    add_generation_flags,
    add_model_flags,
    add_precision_flag,
    add_stream_flags,
    field_config,
    input_paths,
)
from jbert.data.sources.find import find_files
from jbert.storage.outputs import output_file, write_lines, write_records

_LANGUAGE_SUFFIX = re.compile(r"\.(?!gz|xz)[a-z]{2}$")  # as aligned files have


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_stream_flags(
        parser, ".txt or a language such as .de, with a line for each input; or .jsonl, .json, .csv or .tsv"
    )
    parser.add_argument("--code", metavar="NAME", help="the control code, for a decoder that has them")
    parser.add_argument("--to", metavar="LANGUAGE", help="for a model that translates into several")
    add_generation_flags(parser)
    sampling = parser.add_argument_group("sampling")
    sampling.add_argument("--temperature", type=float, metavar="T", help="default: 0, the likeliest token")
    sampling.add_argument("--top-k", type=int, metavar="K", help="among the K likeliest")
    sampling.add_argument("--top-p", type=float, metavar="P", help="among the fewest that have P together")
    sampling.add_argument("--seed", type=int, metavar="N", help="default: 0")
    add_precision_flag(parser)
    add_field_flags(parser)


def run(flags: argparse.Namespace) -> None:
    plain = [".txt", *_LANGUAGE_SUFFIX.findall(flags.output)]
    output = output_file(flags.output, (*plain, ".jsonl", ".json", ".csv", ".tsv"))
    files = find_files(input_paths(flags))
    from jbert.inference.generate import Request
    from jbert.inference.streams import generate_files

    request = Request(*(getattr(flags, name) for name in Request._fields))
    records = generate_files(flags.model, files, field_config(flags), flags.precision, request)
    texts = (record["text"] for record in records)
    count = write_lines(output, texts) if output.suffix in plain else write_records(output, records)
    print(f"Wrote {count:,} texts to {output}.")
