"""The account of a cleaning: what each rule dropped, with samples of it."""

import dataclasses
import re
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

from jbert.data.cleaning.filters import FILTERS

# In the order in which they apply. A document counts under the first that drops it.
LINE_RULES = ("menus", "common_lines")
RULES = ("menus", "too_short", "language", *FILTERS, "excluded", "near_duplicate", "common_lines")
KEPT = "kept"

SAMPLES, SAMPLE_CHARACTERS = 10, 600

Sample = dict[str, Any]  # its `text` and `source`, and perhaps a `url` and a `note`


@dataclasses.dataclass
class Account:
    """The counts and samples of one shard, or of many."""

    documents: Counter[str] = dataclasses.field(default_factory=Counter)  # by rule; for a rule on lines, those changed
    characters: Counter[str] = dataclasses.field(default_factory=Counter)
    languages: Counter[str] = dataclasses.field(default_factory=Counter)  # of the documents that are kept
    masked: Counter[str] = dataclasses.field(default_factory=Counter)
    skipped: Counter[str] = dataclasses.field(default_factory=Counter)
    notices: dict[str, str] = dataclasses.field(default_factory=dict)
    samples: dict[str, list[Sample]] = dataclasses.field(default_factory=dict)

    def add(self, rule: str, record: dict[str, Any], characters: int | None = None, **more: Any) -> None:
        self.documents[rule] += 1
        self.characters[rule] += len(record["text"]) if characters is None else characters
        # The lowest hashes are a fair sample, and the same one however the work was shared out.
        lot = zlib.crc32(record["text"].encode())
        samples = self.samples.setdefault(rule, [])
        if len(samples) < SAMPLES or lot < samples[-1]["lot"]:
            origin = {"source": record["source"], "url": record.get("url")}
            self._offer(rule, [{**origin, **more, "text": shortened(record["text"]), "lot": lot}])

    def merge(self, other: dict[str, Any]) -> None:
        """Add a later account, in the form that `vars` gives."""
        for name in ("documents", "characters", "languages", "masked", "skipped"):
            getattr(self, name).update(other[name])
        self.notices = other["notices"] | self.notices
        for rule, samples in other["samples"].items():
            self._offer(rule, samples)

    def _offer(self, rule: str, samples: Iterable[Sample]) -> None:
        distinct = {sample["lot"]: sample for sample in [*samples, *self.samples.get(rule, ())]}
        self.samples[rule] = [distinct[lot] for lot in sorted(distinct)[:SAMPLES]]

    def report(self, rules: Iterable[str]) -> dict[str, Any]:
        whole = [KEPT, *(rule for rule in RULES if rule not in LINE_RULES)]
        return {
            "documents": sum(self.documents[rule] for rule in whole),
            "characters": self.characters.total(),
            "kept_documents": self.documents[KEPT],
            "kept_characters": self.characters[KEPT],
            "dropped": {
                rule: {"documents": self.documents[rule], "characters": self.characters[rule]} for rule in rules
            },
            "languages": dict(sorted(self.languages.items(), key=lambda entry: (-entry[1], entry[0]))),
            "masked": dict(sorted((+self.masked).items())),
            "skipped": dict(self.skipped),
            "notices": [f"{path}: {message}" for message, path in self.notices.items()],
        }

    def samples_as_text(self) -> str:
        parts = []
        for rule in filter(self.samples.get, (KEPT, *RULES)):
            parts.append(f"======== {rule}: {len(self.samples[rule])} of {self.documents[rule]:,} document(s)")
            for sample in self.samples[rule]:
                lines = [f"-------- {sample.get('url') or sample['source']}", *filter(None, [sample.get("note")])]
                parts.append("\n".join([*lines, *(f"    {line}" for line in sample["text"].split("\n"))]))
        # A page's control characters must not reach a terminal.
        return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", "\n\n".join(parts)) + "\n"


def shortened(text: str, limit: int = SAMPLE_CHARACTERS) -> str:
    return text if len(text) <= limit else f"{text[:limit]}…"
