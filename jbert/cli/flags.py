"""Flags and helpers that several commands share."""

import argparse
import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, get_args

from jbert.config import FieldConfig, ReadConfig
from jbert.config.convert import as_list, to_section
from jbert.config.values import Decimal, Layout, Precision
from jbert.data.corpus.workers import Pool
from jbert.data.parallel.pairs import find_with_prefixes
from jbert.errors import UserError
from jbert.progress import silenced

_OVERRIDE = "--config."
SEVERAL: dict[str, Any] = {"required": True, "nargs": "+", "action": "extend"}  # options for a flag with many values


class Parser(argparse.ArgumentParser):
    """A parser whose errors are `UserError`s."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def number_of(unit: str) -> Callable[[str], float]:
    """Return the type of a flag that takes a number above 0, such as a number of hours."""

    def number(text: str) -> float:
        if not 0 < float(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a number of {unit} above 0")
        return float(text)

    return number


def add_config_flags(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--config", required=required, metavar="FILE_OR_NAME", help="a config file, or a name like tiny"
    )
    parser.epilog = "Override any config key with --config.KEY=VALUE, as in --config.data.train=corpus/."


def take_overrides(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Separate `--config.KEY=VALUE`, `--config.KEY VALUE` and a bare `--config.KEY`, which means true."""
    others, overrides, remaining = [], {}, list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith(_OVERRIDE):
            others.append(argument)
            continue
        key, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
        if not equals:
            value = remaining.pop(0) if remaining and not remaining[0].startswith("--") else "true"
        overrides[key] = value
    return others, overrides


def add_corpus_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--input", **SEVERAL, metavar="PATH", help="files, folders or globs (also gs://), or tfds:NAME")
    parser.add_argument("--output", required=True, metavar="DIR", help="the folder to create, local or on gs://")
    reading = _add_reading_flags(parser)
    reading.add_argument("--layout", choices=get_args(Layout), help="how plain text is split; default: detected")
    reading.add_argument("--skip-bad-records", action="store_true", help="count bad records instead of stopping")


def add_worker_flags(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--workers", type=positive, metavar="N", help="local processes; default: one for each core")
    where.add_argument("--cluster", metavar="ADDRESS", help="work on a Ray cluster: `auto`, or its head's HOST:PORT")


def pool_of(flags: argparse.Namespace) -> Pool:
    return Pool(flags.workers, flags.cluster)


def _add_reading_flags(parser: argparse.ArgumentParser) -> Any:
    reading = parser.add_argument_group("reading the files")
    reading.add_argument("--encoding", metavar="NAME", help="the text encoding; default: UTF-8, or the BOM's")
    reading.add_argument(
        "--text-field", metavar="NAME", help="the column or JSON field to read, or several to join; default: text"
    )
    return reading


def add_model_flags(parser: argparse.ArgumentParser, several: bool = False) -> None:
    kinds = "a work directory, a Hugging Face folder or a hub name"
    if several:
        parser.add_argument("--model", **SEVERAL, help=f"{kinds}; several are averaged")
    else:
        parser.add_argument("--model", required=True, help=kinds)


def add_precision_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precision", choices=get_args(Precision), help="bfloat16 is faster on accelerators; default: float32"
    )


def add_resamples_flag(parser: Any) -> None:
    parser.add_argument(
        "--resamples", type=count, default=1000, metavar="N", help="bootstrap resamples, or 0 for none; default: 1000"
    )


def count(text: str) -> int:
    return 0 if text == "0" else positive(text)


def add_seed_flags(parser: argparse.ArgumentParser, seeds: int, rates: str) -> None:
    parser.add_argument(
        "--learning-rates", type=_rates, default=[], metavar="RATES", help=f"the rates to try; default: {rates}"
    )
    parser.add_argument("--seeds", type=positive, default=seeds, metavar="N", help=f"seeds to run; default: {seeds}")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.epilog = "--config.KEY=VALUE applies to every run."


def _rates(text: str) -> list[float]:
    return list(dict.fromkeys(float(rate) for rate in text.split(",")))


def refuse_overrides(flags: argparse.Namespace, what: str, replacements: Mapping[str, str]) -> None:
    """Refuse an override of a key that the command sets itself. `replacements` has the flag to use for each key."""
    for key in replacements.keys() & flags.overrides.keys():
        raise UserError(f"The {what} sets {key} itself. Pass {replacements[key]} in its place.")


def use_cpu() -> None:
    """Keep JAX off the accelerator, which another process may be using. Call this before importing the rest."""
    import jax

    jax.config.update("jax_platforms", "cpu")


def require_found(paths: list[str]) -> None:
    """Refuse a missing file before a model is loaded. Warnings about the files wait until they are read."""
    with silenced():
        find_with_prefixes(paths)


def add_stream_flags(parser: argparse.ArgumentParser, output: str) -> None:
    parser.add_argument("--input", **SEVERAL, metavar="FILE", help="a text on each line, or a table")
    parser.add_argument("--output", required=True, metavar="FILE", help=f"the file to create: {output}")


def add_generation_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("generating; the defaults are the model's own, where it has some")
    group.add_argument("--prefix", metavar="TEXT", help="text before each source, such as T5's `summarize:`")
    group.add_argument(
        "--max-tokens",
        type=positive,
        metavar="N",
        help="the most to generate; default: 64, or 256 in an encoder-decoder",
    )
    group.add_argument("--min-tokens", type=int, metavar="N", help="the fewest tokens to generate")
    group.add_argument("--beams", type=positive, metavar="N", help="the number of beams in beam search")
    group.add_argument("--length-penalty", type=float, metavar="X", help="higher values favour longer beams")
    group.add_argument("--no-repeat-ngram", type=int, metavar="N", help="never repeat a run of N tokens")
    group.add_argument("--repetition-penalty", type=float, metavar="X", help="above 1, discourages repeated tokens")


def add_size_flag(group: Any) -> None:
    group.add_argument("--size", type=positive, metavar="N", help="cut vectors to N dimensions, and normalise them")


def add_retrieval_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("searching")
    group.add_argument("--rerank", metavar="MODEL", help="a cross-encoder that reorders the best documents")
    group.add_argument("--candidates", type=positive, metavar="N", help="documents to rerank; default: 100")
    for role in ("query", "document"):
        group.add_argument(f"--{role}-prompt", metavar="TEXT", help=f"text before each {role}; default: the model's")
    add_size_flag(group)


def add_field_flags(parser: argparse.ArgumentParser, *fields: str) -> Any:
    reading = _add_reading_flags(parser)
    for field in fields:
        metavar, columns = ("NAMES", "columns") if field.endswith("s") else ("NAME", "column")
        text = f"the {field.partition('-')[0]} {columns}; default: found by name"
        reading.add_argument(f"--{field}", metavar=metavar, help=text)
    return reading


def add_decimal_flag(group: Any) -> None:
    group.add_argument("--decimal", choices=get_args(Decimal), help="the decimal mark in numbers; default: detected")


def field_config(flags: argparse.Namespace, defaults: FieldConfig | None = None) -> FieldConfig:
    values = {name: value for name, value in vars(flags).items() if value is not None}
    return to_section(FieldConfig, vars(defaults or FieldConfig()) | values)


def input_paths(flags: argparse.Namespace) -> list[str]:
    return [path for entry in flags.input for path in as_list(entry)]


def read_config(flags: argparse.Namespace) -> ReadConfig:
    return to_section(ReadConfig, vars(flags))
