"""Turn a corpus into a token store, and report on it."""

import argparse
import json
import logging
import re
from typing import Any

from jbert.cli.flags import add_corpus_flags, add_worker_flags, input_paths, pool_of, read_config
from jbert.config.sections import PUBLISHED_VOCABULARY
from jbert.data.sources.find import find_files
from jbert.data.sources.splits import training_text
from jbert.errors import UserError
from jbert.progress import table
from jbert.storage.files import to_path

log = logging.getLogger(__name__)

_REPORT_KEYS = (
    "files",
    "documents",
    "sentences",
    "tokens",
    "held_out_documents",
    "near_twins",
    "kept_from_held_out",
    "unk_rate",
    "unknown_characters",
    "pieces_per_word",
    "skipped",
    "notices",
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_corpus_flags(parser)
    parser.add_argument("--tokenizer", default=PUBLISHED_VOCABULARY, metavar="MODEL", help="default: %(default)s")
    parser.add_argument("--drop-duplicates", action="store_true", help="keep the first of identical documents")
    parser.add_argument("--share", type=_share, default=(1, 1), metavar="I/N", help="do machine I's share of N")
    add_worker_flags(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def _share(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text} is not a share; for four machines they run from 1/4 to 4/4")
    return int(match[1]), int(match[2])


def run(flags: argparse.Namespace) -> None:
    from jbert.data.corpus.held_out import twins_across_split
    from jbert.data.corpus.prepare import prepare_store
    from jbert.data.corpus.store import TokenStore
    from jbert.tokenizer import load_tokenizer

    if flags.cluster and flags.share != (1, 1):
        raise UserError("A cluster shares out the work itself. Leave out --share.")
    output, files = to_path(flags.output), training_text(find_files(input_paths(flags)))[0]
    tokenizer = load_tokenizer(flags.tokenizer)
    store = prepare_store(files, output, tokenizer, read_config(flags), flags.share, pool_of(flags))
    if store is None:
        waiting = f"This share is done. The last share to finish completes {output}."
        print(json.dumps({"complete": False}) if flags.json else waiting)
        return
    counts = store.manifest | {"held_out_documents": store.manifest["documents"] - store.manifest["train_documents"]}
    if counts.get("near_twins") != 0 and isinstance(store, TokenStore):  # in a bucket, this would fetch all of it
        counts["near_twins"] = len(twins_across_split(store))
    counts = {"near_twins": None, "kept_from_held_out": 0} | counts
    if counts["near_twins"]:
        log.warning(
            f"{counts['near_twins']:,} held-out document(s) have a near twin in training, so a run does not evaluate "
            "them. If none is left, it needs data.eval or data.keep_overlap."
        )
    if "reading" not in counts and not tokenizer.is_wordpiece:
        log.warning(
            f"{output} stays as an earlier jbert made it, without line breaks and indents. "
            "To keep those, pass another --output."
        )
    report = {key: counts[key] for key in _REPORT_KEYS}
    text = _as_text(report, str(output), str(tokenizer), tokenizer.special_tokens.get("unk", "[UNK]"))
    print(json.dumps({"complete": True, **report}) if flags.json else text)


def _as_text(report: dict[str, Any], store: str, tokenizer: str, unknown_token: str) -> str:
    def shown(character: str) -> str:
        code = f"U+{ord(character):04X}"
        return f"{character} {code}" if character.isprintable() else code

    unknown = [f"{shown(character)} ({count:,})" for character, count in report["unknown_characters"].items()]
    skipped = [f"{reason} ({count:,})" for reason, count in report["skipped"].items()]
    twins, kept = report["near_twins"], report["kept_from_held_out"]
    avoided = f"; {kept:,} document(s) were not held out, as they have one" if kept else ""
    rows = [
        ("store", store),
        ("vocabulary", tokenizer),
        ("files", f"{report['files']:,}"),
        ("documents", f"{report['documents']:,} ({report['held_out_documents']:,} held out)"),
        ("near twins", "not counted" if twins is None else f"{twins:,} across the split{avoided}"),
        ("sentences", f"{report['sentences']:,}"),
        ("tokens", f"{report['tokens']:,}"),
        ("pieces per word", f"{report['pieces_per_word']:.2f}"),
        (f"{unknown_token} rate", f"{report['unk_rate']:.3%}"),
        ("unknown", ", ".join(unknown[:8]) or "nothing"),
        *(("skipped", reason) for reason in skipped or ["nothing"]),
        *(("notice", notice) for notice in report["notices"]),
    ]
    return table(rows)
