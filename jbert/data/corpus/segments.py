"""A store's training documents in segments, which can be read by themselves from a disk or a bucket."""

import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from jbert.data.corpus.store import HASH_TYPE, OFFSET_TYPE, Corpus, StoreHeader, damaged, document_hash
from jbert.storage.files import cache_folder, read_bytes, read_range, write_bytes, writing_cache

log = logging.getLogger(__name__)

INDEX = "segments.bin"
# A segment starts with the first document that starts at or after a multiple of this. Runs' orders depend on it.
SEGMENT_TOKENS = 2**16

_DOCUMENTS_AT_ONCE = 2**18


class IndexBuilder:
    """A builder of the index, which has the first document, sentence and token of each segment, and the ends."""

    def __init__(self) -> None:
        self._rows: list[np.ndarray] = []
        self._end, self._last_multiple = np.zeros(3, np.int64), -1

    def add(self, sentences: np.ndarray, tokens: np.ndarray) -> None:
        """Add documents, given the number of sentences and of tokens in each."""
        if not len(tokens):
            return
        sizes = np.column_stack([np.ones_like(tokens), sentences, tokens])
        starts = self._end + np.cumsum(sizes, axis=0) - sizes
        multiples = starts[:, 2] // SEGMENT_TOKENS
        self._rows.append(starts[np.diff(multiples, prepend=self._last_multiple) > 0])
        self._end, self._last_multiple = starts[-1] + sizes[-1], multiples[-1]

    def finished(self) -> np.ndarray:
        return np.concatenate([*self._rows, self._end[None]]).astype(OFFSET_TYPE)


def index_digest(index: np.ndarray) -> str:
    return hashlib.sha256(index.tobytes()).hexdigest()[:24]


@dataclasses.dataclass(frozen=True)
class Segments:
    """Some of a store's documents, which stay where they are until they are read."""

    store: StoreHeader
    index: np.ndarray

    @property
    def document_count(self) -> int:
        return int(self.index[-1, 0] - self.index[0, 0])

    @property
    def sentence_count(self) -> int:
        return int(self.index[-1, 1] - self.index[0, 1])

    @property
    def token_count(self) -> int:
        return int(self.index[-1, 2] - self.index[0, 2])

    def read(self, number: int) -> Corpus:
        """Read a segment and check each of its documents. The offsets count from the segment's start."""
        (document, sentence, token), (last_document, last_sentence, last_token) = self.index[
            number : number + 2
        ].tolist()
        corpus = Corpus(
            read_array(self.store, "tokens", token, last_token),
            read_array(self.store, "sentences", sentence, last_sentence + 1) - token,
            read_array(self.store, "documents", document, last_document + 1) - sentence,
        )
        for offsets, total in ((corpus.sentences, len(corpus.tokens)), (corpus.documents, len(corpus.sentences) - 1)):
            if offsets[0] or offsets[-1] != total or (np.diff(offsets) <= 0).any():
                raise damaged(self.store.folder, f"the offsets have changed after document {document:,}")
        texts = np.split(corpus.tokens, corpus.sentences[corpus.documents[1:-1]])
        hashes = np.frombuffer(b"".join(map(document_hash, texts)), HASH_TYPE)
        if len(changed := np.flatnonzero(hashes != read_array(self.store, "hashes", document, last_document))):
            raise damaged(self.store.folder, f"document {document + changed[0]:,} has changed since it was written")
        return corpus


def concatenated(parts: Sequence[Corpus]) -> Corpus:
    """Join corpora whose offsets count from their own starts."""
    return Corpus(
        np.concatenate([part.tokens for part in parts]),
        np.cumsum(np.concatenate([[0], *(np.diff(part.sentences) for part in parts)])),
        np.cumsum(np.concatenate([[0], *(np.diff(part.documents) for part in parts)])),
    )


def read_array(store: StoreHeader, name: str, start: int, stop: int) -> np.ndarray:
    kind = np.dtype(store.manifest["id_type"]) if name == "tokens" else OFFSET_TYPE
    content = read_range(store.folder / f"{name}.bin", start * kind.itemsize, stop * kind.itemsize)
    if len(content) != (stop - start) * kind.itemsize:
        raise damaged(store.folder, f"{name}.bin is missing or cut short")
    return np.frombuffer(content, kind)


def hashes_of(store: StoreHeader, count: int) -> Iterator[np.ndarray]:
    """Yield the hashes of the store's first `count` documents, in blocks."""
    for first in range(0, count, 16 * _DOCUMENTS_AT_ONCE):
        yield read_array(store, "hashes", first, min(first + 16 * _DOCUMENTS_AT_ONCE, count))


def split_in_segments(store: StoreHeader) -> tuple[Segments, Segments]:
    """Return all the documents, and the held-out ones alone. Those are the last segment, if there are any."""
    index, end = _training_index(store), [store.manifest[name] for name in ("documents", "sentences", "tokens")]
    if index[-1].tolist() != end:
        index = np.vstack([index, end])
    return Segments(store, index), Segments(store, index[index[:, 0] >= store.manifest["train_documents"]])


def _training_index(store: StoreHeader) -> np.ndarray:
    if "index" in store.manifest and (store.folder / INDEX).is_file():
        content = read_bytes(store.folder / INDEX)
        if hashlib.sha256(content).hexdigest()[:24] != store.manifest["index"]:
            raise damaged(store.folder, f"{INDEX} has changed")
        return np.frombuffer(content, OFFSET_TYPE).reshape(-1, 3)
    # The index is optional, and one that a store lacks is built in the cache.
    path = cache_folder() / "indices" / f"{store.manifest['content']}-{store.manifest['train_documents']}.bin"
    if not path.is_file():
        log.info(f"Indexing {store.folder}, which reads its offsets once.")
        builder, count = IndexBuilder(), store.manifest["train_documents"]
        for first, stop in itertools.pairwise([*range(0, count, _DOCUMENTS_AT_ONCE), count]):
            documents = read_array(store, "documents", first, stop + 1)
            sentences = read_array(store, "sentences", int(documents[0]), int(documents[-1]) + 1)
            builder.add(np.diff(documents), np.diff(sentences[documents - documents[0]]))
        with writing_cache():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(path, builder.finished().tobytes())
    return np.fromfile(path, OFFSET_TYPE).reshape(-1, 3)
