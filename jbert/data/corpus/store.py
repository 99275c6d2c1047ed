"""The token store: a corpus as memory-mapped arrays. docs/formats.md describes the files."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jbert.errors import UserError
from jbert.storage.files import local_copy, read_versioned
from jbert.tokenizer import Tokenizer, load_tokenizer
from jbert.tokenizer.loading import TOKENIZER_FOLDER

FORMAT = 1
MANIFEST = "store.json"  # written last: without it, the store is not whole
UNFINISHED = "unfinished.json"
OFFSET_TYPE = np.dtype("<i8")
HASH_TYPE = np.dtype("<i8")


class Corpus(NamedTuple):
    """A run of documents. The offsets count from the start of the whole store."""

    tokens: np.ndarray
    sentences: np.ndarray  # the token at which each sentence starts, and the end of the last
    documents: np.ndarray  # the sentence at which each document starts, and the end of the last

    @property
    def document_count(self) -> int:
        return len(self.documents) - 1

    @property
    def sentence_count(self) -> int:
        return int(self.documents[-1] - self.documents[0])

    @property
    def ids(self) -> np.ndarray:
        return self.tokens[self.sentences[self.documents[0]] : self.sentences[self.documents[-1]]]

    def select(self, documents: np.ndarray) -> "Corpus":
        """Some of the documents, copied into memory."""
        bounds = [self.sentences[self.documents[index] : self.documents[index + 1] + 1] for index in documents]
        return Corpus(
            np.concatenate([self.tokens[offsets[0] : offsets[-1]] for offsets in bounds]),
            np.cumsum(np.concatenate([[0], *map(np.diff, bounds)])),
            np.cumsum([0, *(len(offsets) - 1 for offsets in bounds)]),
        )


@dataclasses.dataclass(frozen=True)
class TokenStore:
    """An open store, with its manifest."""

    folder: Path  # as the user named it, perhaps in a bucket
    manifest: dict[str, Any]
    corpus: Corpus
    hashes: np.ndarray  # of each document's ids
    counts: np.ndarray  # of each id

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.folder / TOKENIZER_FOLDER)
        tokenizer.name = self.manifest["tokenizer"]
        return tokenizer

    def split(self) -> tuple[Corpus, Corpus]:
        """The documents to train on, and those held out, which the store keeps at its end."""
        documents, cut = self.corpus.documents, self.manifest["train_documents"]
        return self.corpus._replace(documents=documents[: cut + 1]), self.corpus._replace(documents=documents[cut:])


def is_store(folder: Path) -> bool:
    """Whether the folder holds a store, whole or not."""
    return (folder / MANIFEST).is_file() or (folder / UNFINISHED).is_file()


def open_store(folder: Path) -> TokenStore:
    if not (folder / MANIFEST).is_file():
        raise UserError(f"The token store {folder} is unfinished. Run its `jbert prepare` command again to finish it.")
    manifest, on_disk = read_versioned(folder / MANIFEST, FORMAT), local_copy(folder)

    def mapped(name: str, kind: np.dtype, length: int) -> np.ndarray:
        path = on_disk / f"{name}.bin"
        if not path.is_file() or path.stat().st_size != length * kind.itemsize:
            raise UserError(
                f"{folder / path.name} is missing or cut short. Copy the store again, or remove it and prepare it anew."
            )
        return np.asarray(np.memmap(path, kind, "r"))

    corpus = Corpus(
        mapped("tokens", np.dtype(manifest["id_type"]), manifest["tokens"]),
        mapped("sentences", OFFSET_TYPE, manifest["sentences"] + 1),
        mapped("documents", OFFSET_TYPE, manifest["documents"] + 1),
    )
    hashes = mapped("hashes", HASH_TYPE, manifest["documents"])
    return TokenStore(folder, manifest, corpus, hashes, mapped("counts", OFFSET_TYPE, manifest["vocab_size"]))
