"""Find hard negatives once, and keep them in the work directory, so that a run resumes with the same on any machine."""

import hashlib
import io
import logging
from collections.abc import Sequence

import numpy as np

from jbert.data.retrieval.documents import Document
from jbert.errors import UserError
from jbert.inference.embed import SentenceEncoder
from jbert.inference.placed import PlacedModel
from jbert.loading.sources import load_weights
from jbert.scoring.nearest import Bm25, nearest
from jbert.storage.files import write_bytes
from jbert.training.workdir import Workdir

log = logging.getLogger(__name__)


class Miner:
    """Each query's nearest documents, by a model or else by BM25."""

    def __init__(self, model: str | None, workdir: Workdir | None) -> None:
        self._model, self._workdir = model, workdir
        self._unsaved: dict[str, np.ndarray] = {}

    def __call__(self, queries: Sequence[str], documents: Sequence[str], top: int) -> np.ndarray:
        digest = hashlib.sha256(ascii([self._model, top, len(queries)]).encode())
        for text in (*queries, *documents):
            digest.update(ascii(text).encode())
        name = f"negatives-{digest.hexdigest()[:16]}.npy"
        if self._workdir and self._workdir.has_checkpoint and (path := self._workdir.path / name).is_file():
            try:
                return np.load(io.BytesIO(path.read_bytes()))
            except (ValueError, EOFError):
                raise UserError(f"{path} is damaged. Remove it, and the negatives are mined again.") from None
        how = self._model or "BM25"
        log.info(f"Mining negatives for {len(queries):,} queries among {len(documents):,} documents, by {how}.")
        if self._model:
            scorer = SentenceEncoder(PlacedModel(load_weights(self._model))).scorer(queries)
        else:
            scorer = Bm25(queries, documents)
        hits = nearest(scorer, (Document(str(number), text) for number, text in enumerate(documents)), top)
        self._unsaved[name] = np.array([[int(hit.document.id) for hit in query_hits] for query_hits in hits], np.int32)
        return self._unsaved[name]

    def save(self) -> None:
        """Write the newly mined negatives, once the work directory has its record."""
        assert self._workdir
        for name, numbers in self._unsaved.items():
            np.save(content := io.BytesIO(), numbers)
            write_bytes(self._workdir.path / name, content.getvalue())
