"""What every format shares: the limits, and one way to deal with a bad record."""

import dataclasses
import re
from collections import Counter

from jbert.config import ReadConfig
from jbert.errors import UserError

MAX_RECORD_SIZE = 64_000_000  # characters, or bytes in a binary format; the longest novels have under 10 million
MAX_NESTING = 100
MAX_DOCUMENT_CHARACTERS = 1_000_000  # a longer document becomes several

_SURROGATE = re.compile("[\ud800-\udfff]")


def option(name: str, value: str = "") -> str:
    """How to set a reading option, both for `prepare` and `vocab` and for `train`."""
    value = f"={value}" if value else ""
    return f"--{name.replace('_', '-')}{value} (in training, --config.data.{name}{value or '=true'})"


def is_damaged(text: str) -> bool:
    """Whether the text holds a byte that could not be decoded, or half of a surrogate pair."""
    return not text.isascii() and bool(_SURROGATE.search(text))


@dataclasses.dataclass
class Reading:
    """One file being read."""

    path: str
    config: ReadConfig
    skipped: Counter[str]  # by reason
    notices: dict[str, str]  # each with the first file that it was about
    may_skip: bool = True  # not where outputs must line up with inputs
    as_written: bool = False  # for scoring, where white space counts
    code_field: str | None = None
    code: str | None = None  # what that field holds in the record whose text was read last
    url: str | None = None  # of the same record, if it has one
    first_byte: int = 0  # of the part that is being read

    def notice(self, message: str) -> None:
        self.notices.setdefault(message, self.path)

    def bad_record(self, place: str, reason: str, fix: str = "Mend it") -> None:
        if not self.may_skip:
            raise UserError(f"{self.path}, {place}: {reason}. {fix}.")
        if not self.config.skip_bad_records:
            raise UserError(f"{self.path}, {place}: {reason}. {fix}, or pass {option('skip_bad_records')}.")
        self.skipped[reason] += 1

    def bad_bytes(self, place: str) -> None:
        fix = f"If the file has another encoding, name it with {option('encoding', 'NAME')}; otherwise mend it"
        self.bad_record(place, f"not valid {self.config.encoding or 'UTF-8'}", fix)

    def too_large(self, place: str) -> UserError:
        return UserError(
            f"{self.path}, {place}: a record is over the limit of {MAX_RECORD_SIZE:,} characters. "
            "Split it into documents, or look for a quote or bracket that is never closed."
        )

    def too_deep(self, place: str) -> UserError:
        return UserError(
            f"{self.path}, {place}: a record is nested deeper than the limit of {MAX_NESTING} levels. "
            "Keep the text in a top-level field, and flatten or drop the rest."
        )
