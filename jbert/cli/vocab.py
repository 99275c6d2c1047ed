"""Learn a vocabulary from a corpus."""

import argparse
from typing import get_args

from jbert.cli.flags import add_corpus_flags, input_paths, positive, read_config
from jbert.config import VocabConfig
from jbert.config.convert import to_section
from jbert.config.sections import VocabKind
from jbert.data.sources import find_files
from jbert.files import local_path, new_folder, require_vacant


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_corpus_flags(parser)
    parser.add_argument("--size", type=positive, default=VocabConfig.size, metavar="N", help="default: %(default)s")
    parser.add_argument("--kind", choices=get_args(VocabKind), default=VocabConfig.kind, help="default: %(default)s")
    parser.add_argument("--cased", action="store_true", help="keep capitals; accents are always kept")


def run(flags: argparse.Namespace) -> None:
    from jbert.api.vocabulary import learn_vocabulary

    config, output = to_section(VocabConfig, vars(flags)), local_path(flags.output, "--output")
    require_vacant(output, "--output")
    files = find_files(input_paths(flags))
    with new_folder(output) as folder:
        tokenizer = learn_vocabulary([files], [1.0], read_config(flags), config)
        tokenizer.save(folder)
    print(f"Wrote {tokenizer.size:,} pieces to {output}.")
