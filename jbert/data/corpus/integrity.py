"""Check a token store's arrays against the digests that it was written with."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jbert.data.sources.checksums import with_checksums
from jbert.data.sources.file import SourceFile

ARRAYS = ("tokens", "sentences", "documents", "hashes")
WHOLE_CHECK_BYTES = 2**31  # a larger store's documents are checked as training reads them

_SAMPLED_DOCUMENTS = 512


def document_hash(ids: np.ndarray) -> bytes:
    return hashlib.blake2b(ids.tobytes(), digest_size=8).digest()


def content_digest(digests: Iterable[bytes]) -> str:
    """Return a store's digest, from the SHA-256 of each of the `ARRAYS`."""
    return hashlib.sha256(b"".join(digests)).hexdigest()[:24]


def has_its_content(folder: Path, manifest: Mapping[str, Any]) -> bool:
    """Return True if the arrays match the digest. This reads them whole, but only again once they have changed."""
    files = with_checksums([SourceFile(str(folder / f"{name}.bin"), 0) for name in ARRAYS])
    return bool(content_digest(bytes.fromhex(str(file.checksum)) for file in files) == manifest["content"])


def spread_sample(documents: int) -> np.ndarray:
    return np.unique(np.linspace(0, documents - 1, _SAMPLED_DOCUMENTS).astype(np.int64))
