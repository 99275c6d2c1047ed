"""Find the nearest documents of a corpus for each query."""

import argparse
import dataclasses

from jbert.cli.flags import (
    SEVERAL,
    add_field_flags,
    add_model_flags,
    add_precision_flag,
    add_retrieval_flags,
    field_config,
    positive,
)
from jbert.config.convert import as_list
from jbert.data.readers.reading import option
from jbert.data.retrieval.beir import find_beir
from jbert.data.retrieval.documents import read_documents
from jbert.data.sources.find import find_files
from jbert.errors import UserError
from jbert.storage.outputs import output_file, write_records


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    kinds = "a text on each line, a table, or a BEIR folder"
    parser.add_argument("--corpus", **SEVERAL, metavar="PATH", help=kinds)
    parser.add_argument("--queries", required=True, metavar="FILE", help=kinds)
    parser.add_argument("--output", required=True, metavar="FILE", help="a new .jsonl, .json, .csv or .tsv file")
    parser.add_argument("--top", type=positive, default=10, metavar="N", help="documents for each query; default: 10")
    add_retrieval_flags(parser)
    add_precision_flag(parser)
    reading = add_field_flags(parser)
    reading.add_argument("--query-field", metavar="NAME", help="like --text-field, but for the queries")


def run(flags: argparse.Namespace) -> None:
    output, fields = output_file(flags.output, (".jsonl", ".json", ".csv", ".tsv")), field_config(flags)
    paths = [path for entry in flags.corpus for path in as_list(entry)]
    corpus = beir.corpus if (beir := find_beir(paths)) else find_files(paths)
    files = beir.queries if (beir := find_beir(as_list(flags.queries))) else find_files(as_list(flags.queries))
    try:
        queries = list(read_documents(files, dataclasses.replace(fields, text_field=flags.query_field), True))
    except UserError as error:  # the readers know the setting by its usual flag
        raise UserError(str(error).replace(option("text_field", "NAME"), "--query-field=NAME")) from None
    from jbert.inference.search import Settings, search

    settings = Settings(*(getattr(flags, name) for name in Settings._fields))
    count = write_records(output, search(flags.model, queries, read_documents(corpus, fields), flags.top, settings))
    print(f"Wrote {count:,} hits for {len(queries):,} queries to {output}.")
