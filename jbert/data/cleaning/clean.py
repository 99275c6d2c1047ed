"""Take a corpus's shards through the stages of cleaning, from wherever an earlier command left off."""

import fnmatch
import functools
import hashlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jbert.data.cleaning import stages
from jbert.data.cleaning.duplicates import bucket_ranges
from jbert.data.cleaning.report import KEPT, Account, shortened
from jbert.data.cleaning.stages import Settings
from jbert.data.corpus.shards import Shard, shards_of, total_size
from jbert.data.corpus.workers import Pool, Workers
from jbert.data.sources.bookkeeping import UNFINISHED_CLEANING
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError
from jbert.progress import Progress
from jbert.storage import buckets
from jbert.storage.files import (
    PARTIAL_SUFFIX,
    files_in,
    read_json,
    remove_folder,
    require_vacant,
    write_bytes,
    write_json,
)
from jbert.storage.locks import writing

REPORT, SAMPLES = "clean-report.json", "clean-samples.txt"
GROUP_BYTES = 8_000_000

_PARTS = ".parts"
_OUTPUT_NAME = re.compile(r"part-(\d+)\.jsonl")


def clean(
    files: Sequence[SourceFile], folder: Path, settings: Settings, pool: Pool, skipped: Counter[str]
) -> dict[str, Any]:
    """Filter and deduplicate the files into the folder, and return the report, which also counts `skipped`."""
    shards = shards_of(files, settings.reading, _digest(_described(settings)), GROUP_BYTES)
    # The output names each document's file.
    shards = [
        shard._replace(name=f"{shard.name}-{_digest([file.name for file in shard.files])[:8]}") for shard in shards
    ]
    key, unfinished_marker = _digest([shard.name for shard in shards]), folder / UNFINISHED_CLEANING
    if not (unfinished_marker.is_file() or (folder / REPORT).is_file()):
        require_vacant(folder, "--output")
    with writing(folder, folder / ".lock"):
        report = read_json(folder / REPORT) if (folder / REPORT).is_file() else {}
        if report and report.get("source") != key and _part_sizes(folder):
            raise UserError(f"{folder} was cleaned from other files or with other flags. Pass another --output.")
        if report.get("parts") != _part_sizes(folder):
            write_json(unfinished_marker, {})
            (folder / REPORT).unlink(missing_ok=True)
            (folder / _PARTS).mkdir(exist_ok=True)
            with pool.started(total_size(shards), unfinished_marker) as workers:
                account = _run_stages(shards, folder / _PARTS, key, settings, workers)
            for match in filter(None, map(_OUTPUT_NAME.fullmatch, files_in(folder))):
                if int(match[1]) >= len(shards):  # from an unfinished command that had more input
                    (folder / match[0]).unlink()
            write_bytes(folder / SAMPLES, account.samples_as_text().encode(errors="replace"))
            account.skipped += skipped
            report = {
                "source": key,
                "parts": _part_sizes(folder),
                "files": len(files),
                **account.report(settings.rules),
            }
            _require_text(report, folder)
            write_json(folder / REPORT, report)
        remove_folder(folder / _PARTS)
        for left_by_a_kill in fnmatch.filter(files_in(folder), f".*{PARTIAL_SUFFIX}"):
            (folder / left_by_a_kill).unlink()
        unfinished_marker.unlink(missing_ok=True)
    return {name: value for name, value in report.items() if name not in ("source", "parts")}


def _part_sizes(folder: Path) -> dict[str, int]:
    if buckets.is_remote(folder):
        sizes = {name: int(entry["size"]) for name, entry in buckets.objects_in(folder).items()}
    else:
        sizes = {path.name: path.stat().st_size for path in folder.glob("part-*")}
    return {name: sizes[name] for name in sorted(sizes) if _OUTPUT_NAME.fullmatch(name)}


def _run_stages(shards: Sequence[Shard], parts: Path, key: str, settings: Settings, workers: Workers) -> Account:
    present, account, passed = set(files_in(parts)), Account(), 0
    _filter([shard for shard in shards if f"{shard.name}.json" not in present], shards, parts, settings, workers)
    for shard in shards:
        account.merge(shard_report := read_json(parts / f"{shard.name}.json"))
        passed += shard_report["passed"]

    ranges = {f"{key}-{buckets.start}.duplicates": buckets for buckets in bucket_ranges(passed)}
    job = functools.partial(stages.find_duplicates, str(parts), [shard.name for shard in shards])
    _with_progress("Finding duplicates", workers, job, [task for task in ranges.items() if task[0] not in present])

    # Each of these reports vouches for an output file, which a command with other input may have overwritten since.
    for stale in (name for name in present if name.endswith(".done") and not name.startswith(key)):
        (parts / stale).unlink()
    tasks = [(shard.number, shard.name, f"{key}-{shard.number}.done") for shard in shards]
    outputs = set(files_in(parts.parent))
    for number, _, name in tasks:  # an output file may also have been deleted
        is_missing = name in present and stages.output_name(number) not in outputs
        if is_missing and read_json(parts / name)["documents"].get(KEPT):
            present.remove(name)
    job = functools.partial(stages.finish_shard, settings, str(parts), list(ranges), len(shards))
    _with_progress("Writing", workers, job, [task for task in tasks if task[2] not in present])
    for _, _, report_name in tasks:
        account.merge(read_json(parts / report_name))

    for sample in account.samples.get("near_duplicate", ()):
        number, place = sample["twin"]
        twin = next(itertools.islice(stages.records_in(parts / f"{shards[number].name}.jsonl"), place, None))
        opening = shortened(" ".join(twin["text"].split()), 150)
        sample["note"] = f"repeats {twin.get('url') or twin['source']}: {opening}"
    return account


def _filter(
    unfinished: Sequence[Shard], shards: Sequence[Shard], parts: Path, settings: Settings, workers: Workers
) -> None:
    job = functools.partial(stages.filter_shard, settings, str(parts))
    total, left = total_size(shards), total_size(unfinished)
    with Progress("Filtering", total, total - left) as progress:
        portable = [shard for shard in unfinished if shard.is_portable]
        # Only this process has an archive or a data set open.
        here = ((shard, job(shard)) for shard in unfinished if not shard.is_portable)
        for shard, _ in itertools.chain(workers.run(job, portable), here):
            progress.advance(shard.size, os.path.basename(shard.files[0].path))


def _with_progress(label: str, workers: Workers, job: Any, tasks: Sequence[Any]) -> None:
    with Progress(label, len(tasks)) as progress:
        for done, _ in enumerate(workers.run(job, tasks), 1):
            progress.advance(1, f"{done:,}/{len(tasks):,}")


def _require_text(report: dict[str, Any], folder: Path) -> None:
    if not report["documents"]:
        reasons = "".join(f" Skipped: {reason} ({count:,})." for reason, count in report["skipped"].items())
        raise UserError(f"The input holds no text.{reasons} Pass files that do.")
    if not report["kept_documents"]:
        rule = max(report["dropped"], key=lambda rule: report["dropped"][rule]["characters"], default="too_short")
        raise UserError(
            f"All {report['documents']:,} document(s) were dropped, most of their text by the rule `{rule}`. "
            f"Read {folder / SAMPLES}, and change the flags or pass --without={rule}."
        )


def _described(settings: Settings) -> list[Any]:
    hashes = {weight: hashlib.sha256(runs.tobytes()).hexdigest() for weight, runs in settings.quotations.hashes.items()}
    return [hashes, *(value for name, value in vars(settings).items() if name != "quotations")]


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]
