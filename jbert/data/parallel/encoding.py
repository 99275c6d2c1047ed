"""Tokenize pairs, and drop those that cannot be trained on."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jbert.data.parallel.pairs import Pair
from jbert.tokenizer import Tokenizer

CUT = "source cut"
BADLY_MATCHED = "badly matched"

_SLACK = 5  # tokens by which short texts may differ, whatever their ratio


class EncodedPair(NamedTuple):
    """A pair's ids, with the special tokens on both sides."""

    source: list[int]
    target: list[int]
    pair: Pair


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
            for target in [next(targets) for _ in pair.targets]:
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
                    kept.append(EncodedPair(next(framed), next(framed), pair))
        return kept

    def hash_of(self, pair: Pair) -> int:
        """Return a hash that a translation's two directions share, as do all the summaries of one text."""
        texts = sorted([pair.source, *pair.targets]) if self.max_ratio else [pair.source]
        return int.from_bytes(hashlib.blake2b("\0".join(texts).encode(), digest_size=8).digest(), signed=True)
