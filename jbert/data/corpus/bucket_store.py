"""Build a token store on gs://: on this machine's disk first, with shares exchanging their parts through the bucket."""

import dataclasses
import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from jbert.config import ReadConfig
from jbert.data.corpus.prepare import PARTS_FOLDER, finished_store, prepare_store, source_key
from jbert.data.corpus.store import FORMAT, MANIFEST, UNFINISHED, TokenStore, is_store
from jbert.data.sources.file import SourceFile
from jbert.storage import buckets
from jbert.storage.files import cache_folder, files_in, require_vacant, write_json
from jbert.tokenizer import Tokenizer


def prepare_in_bucket(
    files: Sequence[SourceFile],
    folder: Path,
    tokenizer: Tokenizer,
    config: ReadConfig,
    share: tuple[int, int],
    workers: int | None,
) -> TokenStore | None:
    """What `prepare_store` does, for a folder in a bucket."""
    key = source_key(files, config, tokenizer.fingerprint)
    if (folder / MANIFEST).exists():
        return finished_store(folder, key)
    if not is_store(folder):
        require_vacant(folder, "--output")
    write_json(folder / UNFINISHED, {"format": FORMAT})
    staging = cache_folder() / "uploads" / hashlib.sha256(f"{folder} {key}".encode()).hexdigest()[:24]

    store = prepare_store(files, staging, tokenizer, config, share, workers)
    if store is None and _exchange_parts(staging / PARTS_FOLDER, folder / PARTS_FOLDER, key, share):
        store = prepare_store(files, staging, tokenizer, config, share, workers)
    if store is None:
        return None
    names = [name for name in files_in(staging) if name != MANIFEST and not name.startswith(".")]
    for group in (names, [MANIFEST]):
        buckets.upload(staging, folder, group)
    buckets.remove(folder, [name for name in files_in(folder) if name.partition("/")[0] in (PARTS_FOLDER, UNFINISHED)])
    shutil.rmtree(staging)  # the store's arrays stay mapped
    return dataclasses.replace(store, folder=folder)


def _exchange_parts(here: Path, there: Path, key: str, share: tuple[int, int]) -> bool:
    """Hand in this share's parts. If it is the last to do so, fetch the others' and say so."""
    number, shares = share
    done = [f"{key}-share-{each}-of-{shares}" for each in range(1, shares + 1)]
    buckets.upload(here, there, set(files_in(here)).difference(files_in(there)))
    write_json(there / done[number - 1], {})
    handed_in = set(files_in(there))
    if not handed_in.issuperset(done):
        return False
    try:
        buckets.download(there, here, handed_in.difference(done, files_in(here)))
    except FileNotFoundError:  # another share, which ended at the same moment, has completed the store
        return False
    return True
