"""A fair sample of a corpus of any size, to learn a vocabulary from."""

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence

from jbert.config import ReadConfig
from jbert.data.readers.reader import Reader
from jbert.data.sentences import cut_to_length
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError
from jbert.progress import Progress

_PASSAGE_CHARACTERS = 2000


def _passages(document: str) -> Iterator[str]:
    for paragraph in filter(None, document.split("\n")):
        yield from cut_to_length(paragraph, _PASSAGE_CHARACTERS)


def sample_of(documents: Iterable[str], characters: int) -> list[str]:
    """Return passages of up to this many characters in all, each of which had the same chance."""
    draw, size = random.Random(0), 0
    kept: list[tuple[float, str]] = []  # a heap, with the next passage to go on top
    for document in documents:
        for passage in _passages(document):
            heapq.heappush(kept, (draw.random(), passage))
            size += len(passage)
        while size > characters:
            size -= len(heapq.heappop(kept)[1])
    return [passage for _, passage in sorted(kept)]


def sample_passages(files: Sequence[SourceFile], config: ReadConfig, characters: int) -> tuple[list[str], Reader]:
    """Return a sample of the files, and the reader, which has counted what it skipped."""
    reader = Reader(config)

    def documents(progress: Progress) -> Iterator[str]:
        shown = 0
        for file in files:
            for document in reader.documents(file):
                yield document
                if reader.bytes_read > shown:
                    progress.advance(reader.bytes_read - shown, f"{reader.bytes_read / 1e6:,.0f} MB")
                    shown = reader.bytes_read

    with Progress("Sampling", sum(file.size for file in files)) as progress:
        passages = sample_of(documents(progress), characters)
    if not passages:
        raise UserError(f"There is no text in {files[0].path}{' or the other files' * (len(files) > 1)}. Pass some.")
    return passages, reader
