"""Tell the data in a folder from the files that programs and people leave beside it."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from jbert.data.sources.archives import ARCHIVE
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError

log = logging.getLogger(__name__)

UNFINISHED_CLEANING = "clean-unfinished.json"

# Hugging Face `datasets`, Spark, Excel, Windows and `jbert clean` write these files.
_BOOKKEEPING = re.compile(
    r"dataset_(infos?|dict)\.json|cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow|_SUCCESS|_(common_)?metadata"
    r"|_(started|committed)_\d+|~\$.*|Thumbs\.db|desktop\.ini|clean-report\.json|clean-samples\.txt"
)
_DESCRIPTION = re.compile(r"(readme|licen[sc]e|citation|changelog)([._-]\w+)*", re.IGNORECASE)
_RECORDS = re.compile(r"\.(csv|tsv|jsonl?|ndjson|parquet|arrow|xls[xm]|conll\w*)(\.\w+)?$", re.IGNORECASE)
_CRAWL = re.compile(r"\.(warc|wet)(\.\w+)?$", re.IGNORECASE)
# A work directory, a store or a vocabulary has both names of a pair.
_JBERT_OUTPUT = (
    {"run.json", "tokenizer"},
    {"run.json", ".lock"},
    {"store.json", "tokens.bin"},
    {"unfinished.json", "parts"},
    {"tokenizer_config.json", "tokenizer.json"},
)


def data_among(files: Sequence[SourceFile], source: str) -> list[SourceFile]:
    """Return the data files among those of one folder or archive."""
    entries: defaultdict[PurePosixPath, set[str]] = defaultdict(set)
    for path in (PurePosixPath(file.name) for file in files):
        for child in (path, *path.parents):
            entries[child.parent].add(child.name)
    outputs = {folder for folder, names in entries.items() if any(pair <= names for pair in _JBERT_OUTPUT)}
    if unfinished := [folder for folder, names in entries.items() if UNFINISHED_CLEANING in names]:
        if PurePosixPath() in unfinished:
            raise UserError(f"{source} is unfinished. Run its `jbert clean` command again to finish it.")
        outputs.update(unfinished)
    outputs.discard(PurePosixPath())
    if outputs:
        log.info(f"{source}: skipped {len(outputs):,} folder(s) that jbert wrote, such as {min(outputs)}.")

    def is_data(path: PurePosixPath) -> bool:
        if not outputs.isdisjoint(path.parents) or any(part.startswith((".", "__MACOSX")) for part in path.parts):
            return False
        is_state = path.name == "state.json" and "dataset_info.json" in entries[path.parent]
        return not is_state and not _BOOKKEEPING.fullmatch(path.name)

    kept = [file for file in files if is_data(PurePosixPath(file.name))]
    # Among plain texts, a README is one more text.
    is_data_set = any(_RECORDS.search(file.name) for file in kept)
    return without_descriptions(kept) if is_data_set else kept


def is_description(file: SourceFile) -> bool:
    """Return True for a README, a licence or the like."""
    holds_data = any(kind.search(file.name) for kind in (_RECORDS, _CRAWL, ARCHIVE))
    return bool(_DESCRIPTION.fullmatch(PurePosixPath(file.name).name)) and not holds_data


def without_descriptions(files: Sequence[SourceFile]) -> list[SourceFile]:
    if described := [file.path for file in files if is_description(file)]:
        log.info(f"Skipped as descriptions of the data: {', '.join(described[:3])}{', …' * (len(described) > 3)}.")
    return [file for file in files if not is_description(file)]
