"""Build a token store from files: in parallel, resumably, and in shares if several machines help."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import filelock

from jbert.config import ReadConfig
from jbert.data.assemble import assemble_store
from jbert.data.chunks import batch_documents, encode_chunk
from jbert.data.readers.reader import Reader, format_suffix
from jbert.data.source_file import SourceFile
from jbert.data.sources import content_digests
from jbert.data.store import FORMAT, MANIFEST, PLAN, TokenStore, is_store, open_store
from jbert.errors import UserError
from jbert.files import read_json, read_versioned, require_vacant, write_json
from jbert.progress import Progress
from jbert.tokenizer import Tokenizer

log = logging.getLogger(__name__)

PARTS_FOLDER = "parts"
GROUP_BYTES = 1_000_000  # small files are read in groups of about this size


class Share(NamedTuple):
    number: int = 1
    of: int = 1


def source_key(files: Sequence[SourceFile], config: ReadConfig, purpose: str) -> str:
    """Changes with the files' content and with how they are read, and not with where they lie."""
    contents = list(zip(content_digests(files), [format_suffix(file.path) for file in files], strict=True))
    options = [getattr(config, field.name) for field in dataclasses.fields(ReadConfig)]
    return hashlib.sha256(json.dumps([contents, options, purpose]).encode()).hexdigest()[:24]


def prepare_store(
    files: Sequence[SourceFile],
    folder: Path,
    tokenizer: Tokenizer,
    config: ReadConfig,
    share: Share = Share(),  # noqa: B008
    workers: int | None = None,
) -> TokenStore | None:
    """Do one share of the work. Returns the store if that completes it, and None if other shares are still out."""
    key = source_key(files, config, tokenizer.fingerprint)
    if not is_store(folder):
        require_vacant(folder, "--output")
    elif (folder / MANIFEST).exists():
        return _finished(folder, key)
    parts = folder / PARTS_FOLDER
    groups = _group(files)
    folder.mkdir(parents=True, exist_ok=True)
    with _waiting_lock(folder / f".share-{share.number}-of-{share.of}.lock"):
        with _waiting_lock(folder / ".lock"):
            if (folder / MANIFEST).exists():
                return _finished(folder, key)
            _start(folder, key)
        mine = dict(itertools.islice(enumerate(groups), share.number - 1, None, share.of))
        _encode_groups(mine, parts, tokenizer, config, workers or _core_count())
    with _waiting_lock(folder / ".lock"):
        if not (folder / MANIFEST).exists():
            if not all(_receipt(parts, index).exists() for index in range(len(groups))):
                return None
            receipts = [read_json(_receipt(parts, index)) for index in range(len(groups))]
            chunks = [_chunk(parts, index, n) for index, done in enumerate(receipts) for n in range(done["chunks"])]
            assemble_store(folder, chunks, receipts, tokenizer, config.drop_duplicates, {"source": key})
        shutil.rmtree(parts, ignore_errors=True)
        (folder / PLAN).unlink(missing_ok=True)
    return open_store(folder)


def _finished(folder: Path, key: str) -> TokenStore:
    store = open_store(folder)
    if store.manifest["source"] != key:
        raise UserError(
            f"{folder} holds a store made from other files, options or another tokenizer. "
            "Pass another --output, or remove it."
        )
    return store


def _start(folder: Path, key: str) -> None:
    """Keep the parts of an earlier attempt if it had the same inputs. They are worthless otherwise."""
    if (folder / PLAN).exists() and read_versioned(folder / PLAN, FORMAT)["source"] != key:
        log.warning(f"The files or options have changed since {folder} was begun, so it starts afresh.")
        shutil.rmtree(folder / PARTS_FOLDER, ignore_errors=True)
    write_json(folder / PLAN, {"format": FORMAT, "source": key})
    (folder / PARTS_FOLDER).mkdir(exist_ok=True)


@contextlib.contextmanager
def _waiting_lock(path: Path) -> Iterator[None]:
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=2)
    except filelock.Timeout:
        log.info(f"Waiting for another process that is preparing {path.parent}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _group(files: Sequence[SourceFile]) -> list[list[SourceFile]]:
    groups: list[list[SourceFile]] = []
    size = GROUP_BYTES
    for file in files:
        if size + file.size > GROUP_BYTES or not groups:
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += file.size
    return groups


def _chunk(parts: Path, group: int, number: int) -> Path:
    return parts / f"{group}-{number}.npz"


def _receipt(parts: Path, group: int) -> Path:
    return parts / f"{group}.json"


@contextlib.contextmanager
def _one_thread_per_call() -> Iterator[None]:
    """Stop `tokenizers` from starting threads of its own, so that the number of workers is the number of cores used."""
    before = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        yield
    finally:
        del os.environ["TOKENIZERS_PARALLELISM"]
        os.environ.update({} if before is None else {"TOKENIZERS_PARALLELISM": before})


def _encode_groups(
    groups: dict[int, list[SourceFile]], parts: Path, tokenizer: Tokenizer, config: ReadConfig, workers: int
) -> None:
    """Read in this thread and encode in the others: `tokenizers`, which does most of the work, releases the GIL."""

    def encode(documents: list[str], path: Path) -> None:
        encode_chunk(documents, tokenizer).save(path)

    def write_receipt(chunks: list[Future[None]], path: Path, content: dict[str, object]) -> None:
        for chunk in chunks:
            chunk.result()
        write_json(path, content)

    pending: collections.deque[Future[None]] = collections.deque()
    sizes = {index: sum(file.size for file in files) for index, files in groups.items()}
    with (
        _one_thread_per_call(),
        ThreadPoolExecutor(workers) as encoders,
        ThreadPoolExecutor(1) as bookkeeper,
        Progress("Tokenizing", sum(sizes.values())) as progress,
    ):
        receipts = []
        for index, files in groups.items():
            if _receipt(parts, index).exists():
                progress.skip(sizes[index])
                continue
            reader, chunks, shown = Reader(config), 0, 0
            for documents in batch_documents(itertools.chain.from_iterable(map(reader.documents, files))):
                if not (path := _chunk(parts, index, chunks)).exists():
                    pending.append(encoders.submit(encode, documents, path))
                while len(pending) > 2 * workers:
                    pending.popleft().result()
                progress.advance(reader.bytes_read - shown, os.path.basename(files[0].path))
                chunks, shown = chunks + 1, reader.bytes_read
            progress.advance(sizes[index] - shown, os.path.basename(files[0].path))
            content = {"chunks": chunks, "files": len(files), "skipped": reader.skipped, "notices": reader.notices}
            receipts.append(bookkeeper.submit(write_receipt, list(pending), _receipt(parts, index), content))
        for receipt in receipts:
            receipt.result()
