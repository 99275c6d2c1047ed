"""Find the files that hold a direction's pairs: aligned files, known by their suffixes, or tables."""

import dataclasses
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from jbert.config.directions import Direction
from jbert.data.readers.decoding import COMPRESSED_SUFFIXES
from jbert.data.readers.formats import format_suffix
from jbert.data.sources.bookkeeping import without_descriptions
from jbert.data.sources.file import SourceFile
from jbert.data.sources.find import find_files
from jbert.data.sources.splits import listed
from jbert.errors import UserError

log = logging.getLogger(__name__)

_SIDES = (("source", "target"), ("src", "tgt"), ("src", "trg"))  # suffixes that name no language
_ENDING = rf"(?:\.txt)?(?:{'|'.join(map(re.escape, COMPRESSED_SUFFIXES))})?"
_LANGUAGE = r"(?!txt|tab|dat|gz|xz|zst)[a-z]{2,3}"


class PairFiles(NamedTuple):
    """The files of one direction, or of pairs that have none."""

    direction: Direction | None
    aligned: list[tuple[SourceFile, SourceFile]]
    tables: list[SourceFile]
    plain_order: Direction | None  # the languages of a source and a target that do not name theirs

    @property
    def name(self) -> str:
        return str(self.direction or "pairs")

    @property
    def files(self) -> list[SourceFile]:
        return [*(file for pair in self.aligned for file in pair), *self.tables]


def find_with_prefixes(paths: Sequence[str]) -> list[SourceFile]:
    """List files as `find_files` does, but let `data/train` also stand for data/train.en, data/train.de and so on."""
    by_path: dict[str, SourceFile] = {}
    for path in paths:
        try:
            files = find_files([path])
        except UserError as error:
            try:
                files = find_files([f"{path}.*"])
            except UserError:
                raise error from None
            if not re.search(r"[*?\[]", path):  # then train.tok.en is another corpus, and not more of train.en
                pattern = re.compile(rf"{re.escape(PurePosixPath(path).name)}\.[\w-]+{_ENDING}")
                files = [dataclasses.replace(file, name="") for file in files if pattern.fullmatch(file.name)]
            if not files:
                raise
        by_path |= {file.path: file for file in files}
    return without_descriptions(list(by_path.values()))


def by_direction(files: Sequence[SourceFile], directions: Sequence[Direction]) -> list[PairFiles]:
    languages = {language for direction in directions for language in direction}
    plain_order = directions[0] if len(languages) == 2 else None
    plain = [pair for sides in _SIDES for pair in _aligned(files, *sides)]
    if plain and len(languages) > 2:
        raise UserError(f"{plain[0][0].path} does not say which language it has. End each file's name with its own.")
    aligned = {
        direction: _aligned(files, *direction) + [pair if direction == plain_order else pair[::-1] for pair in plain]
        for direction in directions
    }
    used = {file for pairs in (plain, *aligned.values()) for pair in pairs for file in pair}
    suffixes = [_LANGUAGE, *map(re.escape, languages), *(suffix for sides in _SIDES for suffix in sides)]
    stems = _by_stem([file for file in files if not format_suffix(file.path)], "|".join(suffixes))
    in_sets = {file for by_suffix in stems.values() if len(by_suffix) > 1 for file in by_suffix.values()}
    others = [file for file in files if file not in used and file not in in_sets]
    for by_suffix in stems.values():
        for suffix, file in by_suffix.items():
            if file in others and (used or suffix in languages) and not file.path.endswith(".txt"):
                raise UserError(f"{file.path} has no file in another language beside it. Add that, or leave this out.")
    if used and (unread := [file for file in others if file.in_folder]):
        log.warning(f"There are aligned files, so these are not read: {listed(unread)}. To read one too, name it.")
    tables = [file for file in others if not (used and file.in_folder)]

    directed = [PairFiles(direction, pairs, tables, plain_order) for direction, pairs in aligned.items()]
    directed = directed or [PairFiles(None, plain, tables, None)]
    if empty := [pair_files.direction for pair_files in directed if not pair_files.files]:
        raise _no_files(empty[0], files, sorted({suffix for sides in stems.values() for suffix in sides}))
    return directed


def _no_files(direction: Direction | None, files: Sequence[SourceFile], suffixes: Sequence[str]) -> UserError:
    problem = f"No two files are in {direction.source} and {direction.target}" if direction else "No direction is set"
    return UserError(
        f"{problem}, and {listed(files)} end in: {', '.join(suffixes) or 'no language'}. Name the languages as the "
        f"files do, as in --config.data.directions={'-'.join(suffixes[:2]) or 'en-de'} (in `evaluate`, --directions)."
    )


def _aligned(files: Sequence[SourceFile], source: str, target: str) -> list[tuple[SourceFile, SourceFile]]:
    stems = _by_stem(files, f"{re.escape(source)}|{re.escape(target)}")
    return [(sides[source], sides[target]) for sides in stems.values() if len(sides) == 2]


def _by_stem(files: Sequence[SourceFile], suffixes: str) -> dict[str, dict[str, SourceFile]]:
    pattern = re.compile(rf"((?:.*[./_-])??)({suffixes}){_ENDING}")
    stems = defaultdict[str, dict[str, SourceFile]](dict)
    for file in files:
        if (match := pattern.fullmatch(file.path)) and (other := stems[match[1]].setdefault(match[2], file)) != file:
            raise UserError(f"{other.path} and {file.path} could both be meant. Move one away, or name the files.")
    return stems
