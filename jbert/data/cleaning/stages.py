"""The three stages of cleaning. Each is a plain function, whose results are files that appear whole."""

import base64
import dataclasses
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from jbert.config import ReadConfig
from jbert.data.cleaning import duplicates
from jbert.data.cleaning.duplicates import Quotations
from jbert.data.cleaning.filters import (
    FILTERS,
    Words,
    filled_lines,
    in_menus,
    is_short,
    masked,
    masked_fields,
    without_lines,
    word_count,
    words_of,
)
from jbert.data.cleaning.language import NO_GUESS, Guess, Language, identify
from jbert.data.cleaning.report import KEPT, Account
from jbert.data.corpus.shards import Shard
from jbert.data.readers.reader import Reader
from jbert.storage.files import new_file, to_path, write_json

Record = dict[str, Any]  # a document, with what jbert knows of it, and under `fields` what else the input had

_WORDS_AT_ONCE = 2**18
_COMMON_IN_DOCUMENTS = 5  # of one shard
_LONG_DOCUMENT = 200_000  # characters


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything besides the files that affects the output."""

    reading: ReadConfig
    rules: tuple[str, ...]  # the rules that apply
    languages: Sequence[Language]
    identifies: bool  # whether there is an identifier, to name each document's language
    min_confidence: float
    min_words: int
    quotations: Quotations
    masks: bool


def filter_shard(settings: Settings, parts: str, shard: Shard) -> None:
    """Run the first stage, which applies the rules that look at one document alone."""
    folder, reader, account = to_path(parts), Reader(settings.reading), Account()
    bands, pending, size, count = [np.zeros((0, duplicates.BANDS), np.uint64)], [], 0, 0
    with new_file(folder / f"{shard.name}.jsonl") as output:
        for file in shard.files:
            source = file.name or PurePosixPath(file.path).name
            for text, url, fields in reader.documents_with_fields(file):
                record = {"text": text, "source": source, "fields": fields} | ({"url": url} if url else {})
                if (words := _filter(record, settings, account)) is None:
                    continue
                output.write(_as_line(record))
                count += 1
                if "near_duplicate" in settings.rules:
                    # A document without words is hashed by its characters.
                    pending.append(words.hashes if words.units else np.array(list(map(ord, record["text"])), np.uint64))
                    if (size := size + len(pending[-1])) > _WORDS_AT_ONCE:
                        bands.append(duplicates.bands_of(pending))
                        pending, size = [], 0
    bands += [duplicates.bands_of(pending)] if pending else []
    duplicates.write_bands(folder / f"{shard.name}.bands", shard.number, np.concatenate(bands))
    account.skipped, account.notices = reader.skipped, reader.notices | account.notices
    write_json(folder / f"{shard.name}.json", vars(account) | {"passed": count})


def _filter(record: Record, settings: Settings, account: Account) -> Words | None:
    """Clean the record in place and return its words, or count it as dropped and return None."""
    original, addresses = record["text"], Counter[str]()
    lines = filled_lines(original)
    are_menus = in_menus(lines) if "menus" in settings.rules else []
    text, menu = original, "\n".join(itertools.compress(lines, are_menus))
    if menu:
        text = without_lines(original, are_menus)
        lines = filled_lines(text)
    judged, guess, removed = "\n".join(lines), NO_GUESS, len(original) - len(text)
    words = words_of(judged)
    if settings.identifies and judged:
        guess = identify(judged)
        record["language"] = guess.code
    rule, note = _failed_rule(judged, words, guess, settings)
    record["text"] = text if judged else original
    if settings.masks:  # in the samples too
        record["text"], menu = masked(record["text"], addresses), masked(menu, Counter())
        record["fields"] = masked_fields(record["fields"], addresses)
    if judged and menu:
        account.add("menus", record | {"text": menu}, removed)
    if not rule:
        account.masked += addresses
        return words
    account.add(rule, record, note=None if addresses else note)
    if len(text) > _LONG_DOCUMENT:
        notice = "a very long document was dropped whole; if each line is a text by itself, pass --layout=lines"
        account.notices.setdefault(notice, record["source"])
    return None


def _failed_rule(text: str, words: Words, guess: Guess, settings: Settings) -> tuple[str | None, str | None]:
    """Return the first rule that the text fails, and a note for its sample."""
    rules = settings.rules
    if not text or ("too_short" in rules and is_short(text, words.count, settings.min_words)):
        return "too_short", None
    if "language" in rules and not any(
        choice.fits(text, guess, settings.min_confidence) for choice in settings.languages
    ):
        return "language", f"identified as {guess.code}, with confidence {guess.confidence:.2f}"
    if failed := next((rule for rule, applies in FILTERS.items() if rule in rules and applies(text, words)), None):
        return failed, None
    if quoted := settings.quotations.found_in(words):
        return "excluded", f"quotes: {quoted}"
    return None, None


def find_duplicates(parts: str, shard_names: Sequence[str], task: tuple[str, range]) -> None:
    """Run the second stage, for one range of the bands' values."""
    folder, (name, buckets) = to_path(parts), task
    duplicates.write_duplicates(folder / name, [folder / f"{shard_name}.bands" for shard_name in shard_names], buckets)


def finish_shard(
    settings: Settings, parts: str, duplicate_names: Sequence[str], shards: int, task: tuple[int, str, str]
) -> None:
    """Run the third stage, which drops the duplicates, and then the lines that many remaining documents have."""
    folder, account, (number, name, report_name) = to_path(parts), Account(), task
    copies = duplicates.duplicates_in(number, shards, [folder / file_name for file_name in duplicate_names])
    common: set[int] = set()
    if "common_lines" in settings.rules:
        originals = (record for place, record in enumerate(records_in(folder / f"{name}.jsonl")) if place not in copies)
        counts = Counter(hash(line) for record in originals for line in set(filled_lines(record["text"])))
        common = {line for line, count in counts.items() if count >= _COMMON_IN_DOCUMENTS}

    def kept() -> Iterator[Record]:
        for place, record in enumerate(records_in(folder / f"{name}.jsonl")):
            if place in copies:
                account.add("near_duplicate", record, twin=copies[place])
            elif _trim(record, common, settings, account):
                account.add(KEPT, record)
                account.languages.update([record["language"]] if "language" in record else [])
                yield record

    with new_file(path := folder.parent / output_name(number)) as output:
        output.writelines(map(_as_line, map(_flattened, kept())))
    if not account.documents[KEPT]:
        path.unlink(missing_ok=True)
    write_json(folder / report_name, vars(account))


def _trim(record: Record, common: set[int], settings: Settings, account: Account) -> bool:
    """Take the common lines out of the record, and return True if enough text is left."""
    lines = filled_lines(record["text"]) if common else []
    are_common = [hash(line) in common for line in lines]
    if not (dropped := list(itertools.compress(lines, are_common))):
        return True
    text = without_lines(record["text"], are_common)
    judged = "\n".join(filled_lines(text))
    if not judged or ("too_short" in settings.rules and is_short(judged, word_count(judged), settings.min_words)):
        account.add("too_short", record, note="without the lines that many documents have")
        return False
    account.add("common_lines", record | {"text": "\n".join(dropped)}, len(record["text"]) - len(text))
    record["text"] = text
    return True


def output_name(shard: int) -> str:
    return f"part-{shard:06d}.jsonl"


def records_in(path: Path) -> Iterator[Record]:
    with path.open("rb") as lines:
        yield from map(json.loads, lines)


def _flattened(record: Record) -> Record:
    """Return a line of the output. The input's own `source` or `language` stands, but `text` is the cleaned text."""
    fields = record.pop("fields")
    return record | {"input_text" if name == "text" else name: value for name, value in fields.items()}


def _as_line(record: Record) -> bytes:
    try:
        line = json.dumps(record, ensure_ascii=False, allow_nan=False, default=_as_json)
    except ValueError:  # JSON has no NaN, so it becomes null
        return _as_line(json.loads(json.dumps(record, default=_as_json), parse_constant=lambda _: None))
    return line.encode(errors="replace") + b"\n"


def _as_json(value: Any) -> str:
    """Return a value that JSON has no type for as text, which for binary data is Base64."""
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeError:
        return base64.b64encode(value).decode()
