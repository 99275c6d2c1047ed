"""Find and open the training and held-out corpora that the `data` section names."""

import contextlib
import hashlib
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jbert.config import Config, DataConfig
from jbert.data.corpus.assemble import copy_without
from jbert.data.corpus.held_out import twins_across_split
from jbert.data.corpus.prepare import prepare_store
from jbert.data.corpus.segments import Segments, hashes_of, read_array, split_in_segments
from jbert.data.corpus.shards import source_key
from jbert.data.corpus.store import (
    MANIFEST,
    Corpus,
    StoreHeader,
    TokenStore,
    damaged,
    is_store,
    open_store,
    read_header,
)
from jbert.data.sources.file import SourceFile
from jbert.data.sources.find import TFDS_PREFIX, find_files
from jbert.data.sources.splits import find_splits, held_out_sets, joined, one_split, set_names
from jbert.errors import UserError
from jbert.storage.buckets import is_remote
from jbert.storage.files import cache_folder, is_vacant, new_folder, to_path, writing_cache
from jbert.storage.locks import waiting_for
from jbert.tokenizer import Tokenizer
from jbert.tokenizer.markers import SENTINELS
from jbert.version import READING

log = logging.getLogger(__name__)

_TAIL_SHARE = 0.05  # of the last document, held out where there are too few to spare whole ones
_MOST_TOKENS_AT_RANDOM = 2**30  # larger stores are read in blocks by default; a change reorders stored runs
_INSIST = "or pass --config.data.keep_overlap=true to accept held-out metrics that flatter"


class Input(NamedTuple):
    """One corpus as the user gave it."""

    name: str
    weight: float
    source: StoreHeader | list[SourceFile]
    code: str | None = None  # its control code
    earlier_content: str | None = None  # the digest of the store on which a resumed run began, under earlier rules


class Inputs(NamedTuple):
    """The corpora of a run, before they are opened."""

    train: list[Input]
    eval: list[Input]


class TrainingCorpus(NamedTuple):
    """The training part of one corpus."""

    name: str
    weight: float
    corpus: Corpus | Segments  # `Segments` are read in blocks
    counts: np.ndarray  # how often each id occurs
    identity: str
    code: str | None = None


class HeldOutCorpus(NamedTuple):
    """The held-out part of one corpus."""

    weight: float  # in the overall metrics
    corpus: Corpus
    code: str | None = None


class Corpora(NamedTuple):
    """A run's open corpora."""

    tokenizer: Tokenizer
    train: list[TrainingCorpus]
    held_out: dict[str, HeldOutCorpus]  # by name

    def log_frequencies(self, with_ends: bool = False) -> np.ndarray:
        """Return each id's add-one log frequency in the training mix. `with_ends` counts documents' end tokens too."""
        is_end = (np.arange(self.tokenizer.size) == self.tokenizer.special.end) & with_ends
        counts = [part.counts + 1 + is_end * part.corpus.document_count for part in self.train]
        frequencies = [count / count.sum() for count in counts]
        return np.log(np.average(frequencies, axis=0, weights=[part.weight for part in self.train]))


def find_inputs(config: Config) -> Inputs:
    """Find each corpus's files or store without reading any text, which is quick and catches most mistakes."""
    data = config.data
    has_corpus_codes = data.has_codes and not data.code_field
    if has_corpus_codes and data.eval and len(data.eval) != len(data.train):
        raise UserError("Each corpus has a control code, so give data.eval one path for each, in the same order.")

    def corpora(paths: Sequence[str]) -> dict[str, Sequence[str]]:
        groups = [[path] for path in paths] if data.weights or has_corpus_codes else [paths]
        return dict(zip(set_names([group[0] for group in groups]), groups, strict=True))

    groups, train, held_out = corpora(data.train), [], []
    weights = data.weights or (1.0,) * len(groups)
    codes: Sequence[str | None] = (data.codes or list(groups)) if has_corpus_codes else [None] * len(groups)
    for (name, paths), weight, code in zip(groups.items(), weights, codes, strict=True):
        if store := _store_at(paths):
            train.append(Input(name, weight, store, code))
            continue
        splits = find_splits(paths, [path for path in data.eval if not _store_at([path])], find_files, is_corpus=True)
        train.append(Input(name, weight, splits.train, code))
        if splits.held_out:
            held_out.append(Input(name, weight, joined(splits.held_out), code))
    if not data.eval:  # unless every corpus has a validation split, each store holds out some documents
        return Inputs(train, held_out if len(held_out) == len(train) else [])
    groups = corpora(data.eval)
    if len(groups) != len(train):
        weights, codes = (1.0,) * len(groups), [None] * len(groups)
    sources = [
        _store_at(paths) or joined(held_out_sets(paths, find_files, is_corpus=True)) for paths in groups.values()
    ]
    return Inputs(train, list(map(Input, groups, weights, sources, codes)))


def _store_at(paths: Sequence[str]) -> StoreHeader | None:
    stores = [path for path in paths if not path.startswith(TFDS_PREFIX) and is_store(to_path(path))]
    if stores and len(paths) > 1:
        raise UserError(f"{stores[0]} is a token store, a corpus by itself. To mix it with others, set data.weights.")
    return read_header(to_path(stores[0])) if stores else None


def check_stores(inputs: Inputs, tokenizer: Tokenizer, pair_head: str | None = None) -> None:
    """Refuse a store that does not suit the run, before it is fetched, which may take an hour."""
    for entry in inputs.train + inputs.eval:
        if not isinstance(store := entry.source, StoreHeader):
            continue
        is_same = tokenizer.fingerprint == store.tokenizer.fingerprint
        # T5 adds its sentinels to the vocabulary, which changes no id of the text.
        if not is_same and tokenizer.fingerprint != store.tokenizer.with_special(SENTINELS).fingerprint:
            raise UserError(
                f"The store {store.folder} was made with {store.tokenizer}, and this run uses {tokenizer}. "
                f"Pass --config.data.tokenizer={store.folder}, or prepare the text again with the run's tokenizer."
            )
        if pair_head and any(entry is trained for trained in inputs.train):
            _check_has_pairs(store, entry.name, pair_head)


def with_earlier_stores(inputs: Inputs, identities: Sequence[str], data: DataConfig) -> Inputs:
    """Replace each corpus's files with the store that a resumed run made of them, where the cache still has that."""
    stores = {}
    for path in (cache_folder() / "stores").glob(f"*/{MANIFEST}") if identities else ():
        with contextlib.suppress(UserError):
            store = read_header(path.parent)
            stores[store.manifest["content"]] = store
    train, held_out = list(inputs.train), inputs.eval
    for number, (entry, identity) in enumerate(zip(inputs.train, identities, strict=False)):
        content, _, training_sentences = identity.rpartition(":")
        train[number] = entry = entry._replace(earlier_content=content)
        if isinstance(entry.source, list) and content in stores:
            train[number] = entry._replace(source=(store := stores[content]))
            if not data.eval and int(training_sentences) < store.manifest["sentences"]:
                held_out = []  # the store has its held-out documents, whatever splits the files have
    return Inputs(train, held_out)


def open_corpora(config: Config, inputs: Inputs, tokenizer: Tokenizer, pair_head: str | None = None) -> Corpora:
    check_stores(inputs, tokenizer, pair_head)
    stores = [_store(entry, tokenizer, config.data) for entry in inputs.train]
    named = [_opened(_store(entry, tokenizer, config.data)) for entry in inputs.eval]
    # A run that began under earlier rules goes on with the training text that it had.
    is_resumed = any(
        entry.earlier_content == store.manifest["content"] for entry, store in zip(inputs.train, stores, strict=True)
    )
    if named and not (config.data.keep_overlap or is_resumed):
        hashes = np.unique(np.concatenate([store.hashes for store in named]))
        stores = [_without(store, hashes, entry.name) for entry, store in zip(inputs.train, stores, strict=True)]

    def evaluated(entry: Input, corpus: Corpus, hashes: np.ndarray, twins: np.ndarray) -> HeldOutCorpus:
        """Leave out of the evaluation what is trained on all the same."""
        seen = np.isin(hashes, twins)
        for store in () if config.data.keep_overlap else stores:
            for block in hashes_of(store, store.manifest["documents" if named else "train_documents"]):
                seen |= np.isin(hashes, block)
        if seen.any():
            corpus = _unseen(corpus, seen, entry.name, is_resumed)
        return HeldOutCorpus(entry.weight, corpus, entry.code)

    train, held_out = [], {}
    for entry, store in zip(inputs.train, stores, strict=True):
        if pair_head:
            _check_has_pairs(store, entry.name, pair_head)
        in_blocks = _is_read_in_blocks(store, config)
        corpus, split_off, counts = (_in_blocks if in_blocks else _whole)(store, entry.name, not named)
        counts = np.pad(counts, (0, tokenizer.size - len(counts)))
        if split_off:
            counts = counts - np.bincount(split_off.ids, minlength=len(counts))
            held_out[entry.name] = HeldOutCorpus(entry.weight, split_off, entry.code)
            first, stop = store.manifest["train_documents"], store.manifest["documents"]
            if first < stop and not (config.data.keep_overlap or is_resumed):
                hashes = read_array(store, "hashes", first, stop)
                held_out[entry.name] = evaluated(entry, split_off, hashes, _twins(store, hashes, in_blocks))
        identity = f"{store.manifest['content']}:{corpus.sentence_count}"
        train.append(TrainingCorpus(entry.name, entry.weight, corpus, counts, identity, entry.code))
    for entry, whole in zip(inputs.eval, named, strict=True):
        held_out[entry.name] = evaluated(entry, whole.corpus, whole.hashes, whole.hashes[:0])
    return Corpora(tokenizer, train, held_out)


def _without(store: StoreHeader, held_out: np.ndarray, name: str) -> StoreHeader:
    """Return the store, or a copy in the cache if it has documents with these hashes and is not too large to copy."""
    if store.manifest["tokens"] > _MOST_TOKENS_AT_RANDOM:
        return store
    hashes = np.concatenate(list(hashes_of(store, store.manifest["documents"])))
    if not len(shared := hashes[np.isin(hashes, held_out)]):
        return store
    if len(shared) == len(hashes):
        raise UserError(f"Every document of {name} is also held out. Set data.eval to other text, {_INSIST}.")
    log.info(f"{len(shared):,} document(s) of {name} are also held out, so training leaves them out.")
    key = f"{store.manifest['content']}-{store.tokenizer.fingerprint}-{hashlib.sha256(shared.data).hexdigest()[:16]}"
    folder = cache_folder() / "stores" / key
    with writing_cache(), waiting_for(folder.with_suffix(".lock")):
        _remove_if_damaged(folder)
        if not is_store(folder):
            with new_folder(folder) as scratch:
                copy_without(store, shared, scratch)
    return open_store(folder)


def _twins(store: StoreHeader, held_out: np.ndarray, in_blocks: bool) -> np.ndarray:
    """Return those of the store's held-out hashes whose documents have a near twin in training."""
    count = store.manifest.get("near_twins")  # the first stores lack it
    if count == 0 or (count is None and in_blocks):
        return held_out[:0]
    return held_out if in_blocks and is_remote(store.folder) else twins_across_split(_opened(store))


def _unseen(held_out: Corpus, seen: np.ndarray, name: str, is_resumed: bool) -> Corpus:
    """Return the held-out documents that training has not `seen`."""
    if not seen.all():
        log.info(f"{seen.sum():,} held-out document(s) of {name} are not evaluated, as training has them or a twin.")
        return held_out.select(np.flatnonzero(~seen))
    cause = f"Every held-out document of {name} is also in the training text, or has a near twin there"
    if not is_resumed:
        raise UserError(f"{cause}. Set data.eval to other text, {_INSIST}.")
    log.warning(f"{cause}, as when the run began, so the held-out metrics flatter.")
    return held_out


def _is_read_in_blocks(store: StoreHeader, config: Config) -> bool:
    if config.data.order or config.finetune.task:
        return config.data.order == "blocks"
    return bool(store.manifest["tokens"] > _MOST_TOKENS_AT_RANDOM)


def _opened(store: StoreHeader) -> TokenStore:
    return store if isinstance(store, TokenStore) else open_store(store.folder)


def _whole(header: StoreHeader, name: str, holds_out: bool) -> tuple[Corpus, Corpus | None, np.ndarray]:
    """Return the documents to train on, those held out, and how often each id occurs in both."""
    store = _opened(header)
    corpus, held_out = _split(store, name) if holds_out else (store.corpus, None)
    return corpus, held_out, store.counts


def _in_blocks(store: StoreHeader, name: str, holds_out: bool) -> tuple[Segments, Corpus | None, np.ndarray]:
    """Return the same as `_whole`, but read only the held-out documents now."""
    segments, held_out = split_in_segments(store)
    counts = read_array(store, "counts", 0, store.manifest["vocab_size"])
    if counts.sum() != store.manifest["tokens"]:
        raise damaged(store.folder, "counts.bin has changed")
    if not holds_out:
        return segments, None, counts
    if not held_out.document_count:
        raise UserError(f"{name} has too few documents to be read in blocks. Set data.order=random.")
    return Segments(store, segments.index[:-1]), held_out.read(0), counts


def whole_corpus(paths: Sequence[str], tokenizer: Tokenizer, reading: DataConfig) -> Corpus:
    """Return every document of a text to score, or of a store."""
    store = _store_at(paths)
    if store and store.tokenizer.fingerprint != tokenizer.fingerprint:
        raise UserError(f"{paths[0]} was made with {store.tokenizer}, and the model has {tokenizer}. Pass text.")
    entry = Input(set_names(paths)[0], 1.0, store or one_split(find_files(paths)))
    return _opened(_store(entry, tokenizer, reading)).corpus


def _store(entry: Input, tokenizer: Tokenizer, reading: DataConfig) -> StoreHeader:
    if isinstance(store := entry.source, StoreHeader):
        return store
    key = source_key(store, reading, tokenizer.fingerprint)
    folder = cache_folder() / "stores" / f"{key}-{READING}"
    with writing_cache():
        _remove_if_damaged(folder)
        if not is_store(folder):
            log.info(f"Building the token store of {entry.name} in {folder}.")
        built = prepare_store(store, folder, tokenizer, reading)
    assert built is not None
    for notice in built.manifest["notices"]:
        log.info(f"{notice}.")
    for reason, count in built.manifest["skipped"].items():
        log.info(f"Skipped in {entry.name}: {reason} ({count:,}).")
    return built


def _remove_if_damaged(folder: Path) -> None:
    if folder.exists() and (problem := _damage(folder)):
        log.warning(f"The cached store {folder} is damaged, and is built again. {problem}")
        shutil.rmtree(folder)


def _damage(folder: Path) -> str | None:
    """Return what is wrong with a cached store, if anything. An unfinished one is left to whoever is preparing it."""
    if not (folder / MANIFEST).exists():
        return None if is_store(folder) or is_vacant(folder) else f"It has no {MANIFEST}."
    try:
        open_store(folder)
    except UserError as error:
        return str(error).partition(". ")[0] + "."
    return None


def _check_has_pairs(store: StoreHeader, name: str, head: str) -> None:
    documents, sentences = store.manifest["documents"], store.manifest["sentences"]
    objective = {"nsp": "next-sentence prediction", "sop": "sentence-order prediction"}[head]
    if head == "nsp" and documents < 2:
        cause = f"is a single document, and {objective} draws its negatives from other documents"
    elif sentences == documents:
        cause = f"has only one-sentence documents, and {objective} needs consecutive sentences"
    else:
        return
    raise UserError(
        f"The corpus {name} {cause}. Pass --config.pretrain.{head}=false to train with MLM alone, "
        "or keep each document's sentences together, with a blank line between documents."
    )


def _split(store: TokenStore, name: str) -> tuple[Corpus, Corpus]:
    train, held_out = store.split()
    if held_out.document_count:
        return train, held_out
    *earlier, first, end = train.documents.tolist()
    if end - first < 2 and not earlier:
        raise UserError(f"The corpus {name} is a single sentence. Pass more text.")
    log.warning(f"{name} has too few documents to hold some out, so the end of the last one is held out instead.")
    cut = end - max(round(_TAIL_SHARE * (end - first)), 1)
    return train._replace(documents=np.unique([*earlier, first, cut])), train._replace(documents=np.array([cut, end]))
