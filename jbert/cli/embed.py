"""Write a vector for each text of a file."""

import argparse

from jbert.cli.flags import (
    add_field_flags,
    add_model_flags,
    add_precision_flag,
    add_size_flag,
    add_stream_flags,
    field_config,
    input_paths,
)
from jbert.data.sources.find import find_files
from jbert.errors import UserError
from jbert.storage.outputs import output_file


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_stream_flags(parser, ".npy, .jsonl or .parquet")
    parser.add_argument("--layer", type=_layers, metavar="N[,N…]", help="several are averaged; default: -1")
    parser.add_argument(
        "--pooling",
        choices=["mean", "max", "cls", "last", "none", "model"],
        default="mean",
        help="default: mean; `model` follows an embedding model's own recipe",
    )
    recipe = parser.add_argument_group("with --pooling=model")
    recipe.add_argument("--role", metavar="query|document", help="whose prompt the texts get")
    recipe.add_argument("--prompt", metavar="TEXT", help="to put before each text in place of that")
    add_size_flag(recipe)
    add_precision_flag(parser)
    add_field_flags(parser)


def _layers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def run(flags: argparse.Namespace) -> None:
    output, files = output_file(flags.output, (".npy", ".jsonl", ".parquet")), find_files(input_paths(flags))
    if flags.pooling == "none" and output.suffix != ".jsonl":
        raise UserError(
            "--pooling=none gives each text its own number of vectors. Pass an --output that ends in .jsonl."
        )
    if flags.pooling == "model" and flags.layer:
        raise UserError("A model's own vectors come from its last layer. Leave out --layer, or pass another --pooling.")
    if flags.pooling != "model" and (flags.role, flags.prompt, flags.size) != (None, None, None):
        raise UserError("--role, --prompt and --size belong to a model's own vectors. Pass --pooling=model.")
    from jbert.inference.streams import embed_files, encode_files

    inputs = flags.model, files, field_config(flags), output
    if flags.pooling == "model":
        count = encode_files(*inputs, flags.precision, flags.role, flags.prompt, flags.size)
    else:
        count = embed_files(*inputs, flags.layer or [-1], flags.pooling, flags.precision)
    print(f"Wrote the vectors of {count:,} texts to {output}.")
