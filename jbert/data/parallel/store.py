"""Tokenize pairs of texts, drop those that cannot be trained on, and store the rest as packed rows."""

import contextlib
import dataclasses
import hashlib
import heapq
import itertools
import logging
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jbert.config import DataConfig
from jbert.data.corpus.shards import source_key
from jbert.data.labelled.splits import folded
from jbert.data.parallel.pairs import Pair, PairFiles, Pairs, named_order
from jbert.data.rows.sequences import pack_rows
from jbert.data.sources.file import SourceFile, with_checksums
from jbert.errors import UserError
from jbert.storage.files import cache_folder, new_folder, read_json, write_json, writing_cache
from jbert.storage.locks import waiting_for
from jbert.tokenizer import Tokenizer
from jbert.version import READING

log = logging.getLogger(__name__)

CUT = "source cut"
BADLY_MATCHED = "badly matched"

_SLACK = 5  # tokens by which short texts may differ, whatever their ratio

_MANIFEST = "pairs.json"
# Every id; where each source and target starts; each pair's hash; the pairs in order of rows; where each row starts;
# the hash of each source and target.
_ARRAYS = ("tokens", "offsets", "hashes", "members", "rows", "sentences")
_INDEX = np.dtype("<i8")
_BLOCK = 2**18  # pairs that are looked up together
_POOL = 1024  # pairs that are encoded, and packed, together
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 1000
_SPARE_TARGET_ROOM, _LENGTH_MULTIPLE = 1.25, 8
_PAIRS_BETWEEN_LINES = 200 * _POOL


class EncodedPair(NamedTuple):
    """A pair's ids, with the special tokens on both sides."""

    source: list[int]
    target: list[int]
    pair: Pair
    target_text: str


def with_prefix(prefix: str, text: str) -> str:
    return f"{prefix.strip()} {text}" if prefix.strip() else text


@dataclasses.dataclass(frozen=True)
class PairRules:
    """The settings that decide the ids of a direction's pairs, and which pairs are kept."""

    length: int  # the most tokens on either side
    prefix: str  # before each source
    max_ratio: float | None  # for translations; without one, a long source is cut and not dropped

    def encode(self, pairs: Sequence[Pair], tokenizer: Tokenizer, account: Counter[str]) -> list[EncodedPair]:
        """Return an encoded pair for each target. `account` counts what is dropped or cut."""
        frame, room = tokenizer.frame, tokenizer.frame.room(self.length)
        sources = tokenizer.first_ids_of([with_prefix(self.prefix, pair.source) for pair in pairs], room)
        targets = iter(tokenizer.for_targets.first_ids_of([text for pair in pairs for text in pair.targets], room))
        prefix_length, kept = len(tokenizer.ids_of([self.prefix.strip()])[0]), []
        for pair, source in zip(pairs, sources, strict=True):
            for text, target in [(text, next(targets)) for text in pair.targets]:
                shorter, longer = sorted([len(source) - prefix_length, len(target)])
                if not pair.source or shorter < 1:
                    account["empty"] += 1
                elif len(target) > room or (self.max_ratio and len(source) > room):
                    account["overlong"] += 1
                elif self.max_ratio and longer > self.max_ratio * shorter + _SLACK:
                    account[BADLY_MATCHED] += 1
                else:
                    account[CUT] += len(source) > room
                    framed = ([*frame.before, *ids[:room], *frame.after] for ids in (source, target))
                    kept.append(EncodedPair(next(framed), next(framed), pair, text))
        return kept

    def hash_of(self, pair: Pair) -> int:
        """Return a hash that a translation's two directions share, as do all the summaries of one text."""
        texts = sorted([pair.source, *pair.targets]) if self.max_ratio else [pair.source]
        return _hash("\0".join(texts))


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def sentence_hashes(pairs: Iterable[Pair], with_targets: bool) -> set[int]:
    return {_hash(folded(text)) for pair in pairs for text in (pair.source, *(pair.targets if with_targets else ()))}


class PairStore:
    """One direction's pairs, opened from the cache."""

    def __init__(self, folder: Path) -> None:
        self._folder, manifest = folder, read_json(folder / _MANIFEST)
        if manifest["content"] != _digests(folder):
            raise ValueError("its arrays have changed since they were written")
        self._tokens = np.memmap(folder / "tokens.bin", manifest["id_type"], "r")
        self._offsets, self._members, self._rows = (
            np.memmap(folder / f"{name}.bin", _INDEX, "r") for name in ("offsets", "members", "rows")
        )
        self.identity = ":".join(digest[:8] for digest in manifest["content"][:-1])
        self.inputs, self.account = manifest["inputs"], manifest["account"]
        self.lengths: tuple[int, int] = manifest["lengths"][0], manifest["lengths"][1]  # of a row's two sides
        self.token_counts: list[int] = manifest["token_counts"]
        self.length_correlation: float = manifest["length_correlation"]
        self.held_out = [Pair(place, source, tuple(targets)) for place, source, targets in manifest["held_out"]]
        self.pair_count, self.row_count = len(self._members), len(self._rows) - 1
        self._left_out: set[int] = set()
        self._gaps = np.zeros(0, _INDEX)  # for each row that is left empty, how many rows before it are not

    def row(self, number: int) -> list[tuple[np.ndarray, np.ndarray]]:
        number += int(np.searchsorted(self._gaps, number, "right"))
        pairs = self._members[self._rows[number] : self._rows[number + 1]].tolist()
        bounds = (self._offsets[2 * pair : 2 * pair + 3] for pair in pairs if pair not in self._left_out)
        return [(self._tokens[start:middle], self._tokens[middle:stop]) for start, middle, stop in bounds]

    def leave_out(self, held_out: Set[int], with_targets: bool) -> int:
        """Take the pairs that have a sentence with one of these hashes out of the rows, and return their number."""
        sentences = np.memmap(self._folder / "sentences.bin", _INDEX, "r").reshape(-1, 2)[:, : 1 + with_targets]
        hashes = np.array(sorted(held_out), _INDEX)
        positions = np.concatenate(
            [
                first + np.flatnonzero(np.isin(sentences[self._members[first : first + _BLOCK]], hashes).any(axis=1))
                for first in range(0, len(self._members), _BLOCK)
            ]
        )
        rows, counts = np.unique(np.searchsorted(self._rows, positions, "right") - 1, return_counts=True)
        empty = rows[counts == self._rows[rows + 1] - self._rows[rows]]
        self._left_out, self._gaps = set(self._members[positions].tolist()), empty - np.arange(len(empty))
        self.pair_count, self.row_count = len(self._members) - len(positions), len(self._rows) - 1 - len(empty)
        if len(positions):
            self.identity += f":{hashlib.sha256(positions.astype(_INDEX).tobytes()).hexdigest()[:8]}"
        return len(positions)


def open_pairs(
    files: PairFiles,
    config: DataConfig,
    rules: PairRules,
    tokenizer: Tokenizer,
    hold_out: bool,
    held_elsewhere: Set[int] = frozenset(),
) -> PairStore:
    """Open the store, and build it if the cache lacks it.

    With `hold_out`, some pairs stay as texts, in no row. Where possible, they are those that share a sentence with the
    held-out pairs of other directions, whose hashes are `held_elsewhere`.
    """
    settings = [files.direction, files.plain_order, len(files.aligned), config.pair_field, dataclasses.astuple(rules)]
    settings += [*(named_order(file, files.direction) for file in files.files), *sorted(held_elsewhere), READING]
    key = source_key(files.files, config, str([*settings, tokenizer.fingerprint, tokenizer.frame, hold_out]))
    folder = cache_folder() / "pairs" / key
    with writing_cache(), waiting_for(folder.with_suffix(".lock")):
        if folder.exists():
            try:
                return PairStore(folder)
            except (UserError, OSError, ValueError, KeyError, TypeError):
                log.warning(f"The cached store {folder} is damaged, and is built again.")
                shutil.rmtree(folder)
        log.info(f"Building the store of {files.name} in {folder}.")
        with new_folder(folder) as scratch:
            pairs = Pairs(files, config)
            manifest = _write_ids(scratch, pairs, rules, tokenizer, config.drop_duplicates, hold_out, held_elsewhere)
            if not _write_rows(scratch, manifest["lengths"], list(map(rules.hash_of, manifest["held_out"]))):
                dropped = ", ".join(f"{count:,} {reason}" for reason, count in manifest["account"].items())
                raise UserError(
                    f"{files.files[0].path} leaves no {files.name} to train on ({dropped or 'it has too few'}). "
                    "Check the columns and data.directions, or raise train.seq_len."
                )
            write_json(scratch / _MANIFEST, manifest | {"inputs": pairs.inputs, "content": _digests(scratch)})
        return PairStore(folder)


def _digests(folder: Path) -> list[str | None]:
    return [file.checksum for file in with_checksums([SourceFile(str(folder / f"{name}.bin"), 0) for name in _ARRAYS])]


def _write_ids(
    folder: Path,
    pairs: Iterable[Pair],
    rules: PairRules,
    tokenizer: Tokenizer,
    drop_duplicates: bool,
    hold_out: bool,
    held_elsewhere: Set[int],
) -> dict[str, Any]:
    account, seen, stream = Counter[str](), set[Pair](), iter(pairs)
    held_out: dict[int, Pair] = {}  # the pairs with the lowest hashes
    shared: dict[int, Pair] = {}  # the pairs with a sentence that another direction holds out
    moments, longest_target, end = np.zeros((3, 3)), 0, 0  # sums of the products of 1 and the two lengths
    with contextlib.ExitStack() as closing:
        names = (*_ARRAYS[:3], _ARRAYS[-1])
        tokens, offsets, hashes, sentences = (
            closing.enter_context((folder / f"{name}.bin").open("wb")) for name in names
        )
        offsets.write(np.zeros(1, _INDEX).tobytes())
        for read in itertools.count(_POOL, _POOL):
            if not (pool := list(itertools.islice(stream, _POOL))):
                break
            if drop_duplicates:
                pool = _unseen(pool, seen, account)
            for pair in pool if held_elsewhere else ():
                is_shared = not held_elsewhere.isdisjoint(sentence_hashes([pair], True))
                if is_shared and pair.source and all(pair.targets) and len(shared) < _MOST_HELD_OUT:
                    shared.setdefault(rules.hash_of(pair), pair)
            if not (kept := rules.encode(pool, tokenizer, account)):
                continue
            sides = [ids for encoded in kept for ids in encoded[:2]]
            lengths = np.array(list(map(len, sides)), _INDEX)
            pool_hashes = [rules.hash_of(encoded.pair) for encoded in kept]
            tokens.write(np.fromiter(itertools.chain.from_iterable(sides), tokenizer.id_type).tobytes())
            offsets.write((end + np.cumsum(lengths, dtype=_INDEX)).tobytes())
            hashes.write(np.array(pool_hashes, _INDEX).tobytes())
            texts = (text for encoded in kept for text in (encoded.pair.source, encoded.target_text))
            sentences.write(np.array([_hash(folded(text)) for text in texts], _INDEX).tobytes())
            terms: np.ndarray = np.column_stack([np.ones(len(kept)), lengths.reshape(-1, 2)])
            moments, longest_target = moments + terms.T @ terms, max(longest_target, int(lengths[1::2].max()))
            end += int(lengths.sum())
            if hold_out:
                held_out = dict(zip(pool_hashes, (encoded.pair for encoded in kept), strict=True)) | held_out
                held_out = {number: held_out[number] for number in heapq.nsmallest(_MOST_HELD_OUT, held_out)}
            if read % _PAIRS_BETWEEN_LINES == 0:
                log.info(f"Read {read:,} pairs.")

    count, sources, targets = map(int, moments[0])
    covariance, target_length = moments[1:, 1:] * count - np.outer(moments[0, 1:], moments[0, 1:]), rules.length
    if count and not rules.max_ratio:  # a row of summaries is far shorter than their sources'
        room = max(longest_target, _SPARE_TARGET_ROOM * rules.length * targets / sources)
        target_length = min(rules.length, int(-(-room // _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE))
    spreads = covariance[0, 0] * covariance[1, 1]
    wanted = min(max(round(_HELD_OUT_SHARE * count), 1), _MOST_HELD_OUT)
    is_enough = wanted <= 2 * len(shared) <= 4 * wanted
    return {
        "id_type": tokenizer.id_type.str,
        "lengths": [rules.length, target_length],
        "token_counts": [sources, targets],
        "length_correlation": float(covariance[0, 1] / spreads**0.5) if spreads > 0 else 1.0,
        "account": dict(+account),
        "held_out": list(shared.values()) if is_enough else list((shared | held_out).values())[:wanted],
    }


def _unseen(pairs: list[Pair], seen: set[Pair], account: Counter[str]) -> list[Pair]:
    kept = []
    for pair in pairs:
        if (texts := pair._replace(place="")) in seen:
            account["duplicate"] += 1
        else:
            seen.add(texts)
            kept.append(pair)
    return kept


def _write_rows(folder: Path, lengths: list[int], held_out: list[int]) -> int:
    """Pack the pairs whose hashes are not held out into rows, and return their number."""
    packed = 0
    with contextlib.ExitStack() as closing:
        members, rows = (closing.enter_context((folder / f"{name}.bin").open("wb")) for name in _ARRAYS[3:5])
        rows.write(np.zeros(1, _INDEX).tobytes())
        for first in range(0, (folder / "hashes.bin").stat().st_size // _INDEX.itemsize, _POOL):
            hashes = np.fromfile(folder / "hashes.bin", _INDEX, _POOL, offset=first * _INDEX.itemsize)
            offsets = np.fromfile(
                folder / "offsets.bin", _INDEX, 2 * len(hashes) + 1, offset=2 * first * _INDEX.itemsize
            )
            kept = np.flatnonzero(~np.isin(hashes, held_out))
            for row in pack_rows(np.diff(offsets).reshape(-1, 2)[kept].tolist(), *lengths):
                packed += len(row)
                members.write((first + kept[row]).astype(_INDEX).tobytes())
                rows.write(np.array([packed], _INDEX).tobytes())
    return packed
