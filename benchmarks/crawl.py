"""From a crawl to a store: what `clean` keeps and drops, its speed beside datatrove's, and reading from a bucket."""

import argparse
import contextlib
import io
import json
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.common import make_run, measured, report, run_parts
from jbert.cli import main
from jbert.config import FieldConfig, ReadConfig
from jbert.config.sections import PUBLISHED_VOCABULARY
from jbert.data.cleaning.filters import words_of
from jbert.data.cleaning.report import RULES
from jbert.data.corpus import segments
from jbert.data.corpus.assemble import assemble_store
from jbert.data.corpus.chunks import batch_documents, encode_chunk
from jbert.data.labelled.tags import read_tags
from jbert.data.readers.reader import Reader
from jbert.data.sources.find import find_files
from jbert.storage import buckets
from jbert.storage.files import files_in, to_path
from jbert.tokenizer import load_tokenizer
from tests.support import emulator

CODES = {"aii": "aii-Syrc", "cmn_hans": "cmn", "ell_monotonic": "ell", "tzm_tfng": "tzm-Tfng"}  # or the file's name


def documents(path: Path, **reading: Any) -> list[str]:
    reader = Reader(ReadConfig(**reading))
    return [text for file in find_files([str(path)]) for text in reader.documents(file)]


def write_texts(path: Path, texts: Sequence[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text, "url": str(n)}) + "\n" for n, text in enumerate(texts)))
    return path


def cleaned(source: Path | Sequence[str], *flags: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The report, and the records that are kept."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()) as printed:
        path = source if isinstance(source, Path) else write_texts(Path(scratch, "texts.jsonl"), source)
        assert main(["clean", f"--input={path}", f"--output={scratch}/clean", "--json", *flags]) == 0
        lines = [line for file in Path(scratch, "clean").glob("*.jsonl") for line in file.read_bytes().splitlines()]
    return json.loads(printed.getvalue()), list(map(json.loads, lines))


def runs_in(text: str) -> set[tuple[str, ...]]:
    units = words_of(text).units
    return {tuple(units[n : n + 5]) for n in range(max(len(units) - 4, 1))}


def similarity(one: set[Any], other: set[Any]) -> float:
    """Jaccard's, exactly."""
    return (shared := len(one & other)) / (len(one) + len(other) - shared)


def duplicates(flags: argparse.Namespace) -> list[bool]:
    articles, draw, copies = documents(flags.data / "wikipedia"), random.Random(0), []
    for text in draw.sample([own for own in articles if 300 < len(own.split(" ")) < 3000], 1000):
        words, runs = text.split(" "), runs_in(text)
        while similarity(runs, runs_in(" ".join(words))) > 0.905:
            for _ in range(max(len(words) // 600, 1)):
                words[draw.randrange(len(words))] = f"word{draw.randrange(10**6)}"
        copies.append(" ".join(words))
    others = ",".join(rule for rule in RULES if rule != "near_duplicate")
    numbers = {int(record["url"]) for record in cleaned([*articles, *copies], f"--without={others}")[1]}
    removed = 1 - sum(number >= len(articles) for number in numbers) / len(copies)
    # Wikipedia has near copies of its own, such as the stubs that differ only in a date.
    runs, gone = list(map(runs_in, articles)), set(range(len(articles))) - numbers
    twins = sum(any(similarity(runs[number], earlier) >= 0.5 for earlier in runs[:number]) for number in gone)
    report(f"of {len(articles):,} articles, removed", f"{len(gone)}, of which {twins} have a twin at 0.5 or more")
    left, (found, _) = (len(articles) - len(gone)) / (len(articles) - twins), cleaned(articles, "--language=en")
    shares = (found[f"kept_{what}"] / found[what] for what in ("documents", "characters"))
    report("with every rule, kept", "{:.1%} of the articles and {:.1%} of their text".format(*shares))
    return [
        report(f"of {len(copies):,} copies at 0.9, removed", f"{removed:.1%}", "98%", removed >= 0.98),
        report("of the distinct articles, kept", f"{left:.2%}", "99%", left >= 0.99),
    ]


def exclusion(flags: argparse.Namespace) -> list[bool]:
    """Each test sentence goes into the middle of its own few lines of news, punctuated as running text is."""
    folder = flags.data / "masakhaner" / "swa"
    tests = [own.words for own in read_tags(find_files([str(folder / "test.txt")]), FieldConfig(), True)]
    news = documents(folder / "voa_corpus_without_heldout.txt.gz", layout="lines")
    texts = [" ".join(news[first : first + 6]) for first in range(0, len(news), 6)]
    for number, words in enumerate(tests):
        sentence = " ".join(words).replace(" ,", ",").replace(" .", ".")
        texts[number] = " ".join([*news[6 * number : 6 * number + 3], sentence, *news[6 * number + 3 : 6 * number + 6]])
    found, kept = cleaned(texts, f"--exclude={folder / 'test.txt'}", "--language=swa")
    numbers = {int(record["url"]) for record in kept}
    long = [number for number, words in enumerate(tests) if len(words) >= 8]
    others = range(len(tests), len(texts))
    report(f"of {len(others):,} other documents, kept", f"{len(numbers.intersection(others)):,}")
    report("  dropped", str({rule: own["documents"] for rule, own in found["dropped"].items()}))
    left = len(numbers.intersection(long))
    return [report(f"of {len(long):,} planted sentences of 8 words or more, left", str(left), "0", not left)]


def languages(flags: argparse.Namespace) -> list[bool]:
    held = []
    for path in sorted((flags.data / "udhr").glob("*.txt")):
        found, _ = cleaned(path, f"--language={CODES.get(path.stem, path.stem)}")
        lost = 1 - found["kept_characters"] / found["characters"]
        causes = {rule: own["characters"] for rule, own in found["dropped"].items() if own["characters"]}
        held.append(
            report(f"{path.stem}, {found['documents']} documents: lost", f"{lost:.1%} {causes}", "5%", lost <= 0.05)
        )
    return held


def timed_clean(folder: Path) -> tuple[float, float]:
    found = measured(
        sys.executable, "-m", "jbert", "clean", "--language=en", f"--input={folder}", f"--output={folder}-out"
    )
    shutil.rmtree(f"{folder}-out")
    return found


def in_files(folder: Path, texts: Sequence[str], count: int) -> Path:
    folder.mkdir()
    for number in range(count):
        write_texts(folder / f"{number:03d}.jsonl", texts[number::count])
    return folder


def speed(flags: argparse.Namespace) -> list[bool]:
    """The crawled pages and a third of the articles, in two files of equal size."""
    texts = documents(flags.data / "webcrawl") + documents(flags.data / "wikipedia")[::3]
    with tempfile.TemporaryDirectory() as scratch:
        folder = in_files(Path(scratch, "texts"), texts, 2)
        ours, _ = timed_clean(folder)
        theirs, _ = measured(flags.peer, Path(__file__).with_name("crawl_peer.py"), folder, Path(scratch, "peer"))
    report(f"{sum(map(len, texts)) / 1e6:.0f} million characters", f"jbert {ours:.1f} s, datatrove {theirs:.1f} s")
    return [report("clean's speed over datatrove's", f"{theirs / ours:.1f} times", "1.5", theirs >= 1.5 * ours)]


def tenfold(flags: argparse.Namespace) -> list[bool]:
    """Half of the articles; and ten times those, each time with its letters swapped round so that none is a copy."""
    texts, found = documents(flags.data / "wikipedia")[::2], []
    for times in (1, 10):
        swaps = [str.maketrans("aeiouybcdf", ("aeiouybcdf" * 2)[turn : turn + 10]) for turn in range(times)]
        with tempfile.TemporaryDirectory() as scratch:
            folder = in_files(
                Path(scratch, "texts"), [text.translate(swap) for swap in swaps for text in texts], 4 * times
            )
            found.append(
                measured(sys.executable, "-m", "jbert", "clean", f"--input={folder}", f"--output={scratch}/out")
            )
        report(f"clean, {times * len(texts):,} documents", "{:.1f} s, {:.0f} MB".format(*found[-1]))
    ratio = found[1][0] / found[0][0]
    return [report("ten times the input: time", f"{ratio:.1f} times", "11", ratio <= 11)]


def repeated_store(folder: Path, corpus: Path, times: int) -> None:
    tokenizer, paths = load_tokenizer(PUBLISHED_VOCABULARY), []
    folder.mkdir()
    for number, texts in enumerate(batch_documents(documents(corpus))):
        paths.append(folder.parent / f"{number}.npz")
        encode_chunk(texts, tokenizer).save(paths[-1])
    assemble_store(folder, paths * times, [], tokenizer, ReadConfig(), "")


@contextlib.contextmanager
def counting_reads() -> Iterator[list[int]]:
    read_range, sizes = segments.read_range, []
    segments.read_range = lambda path, start, stop: sizes.append(stop - start) or read_range(path, start, stop)
    try:
        yield sizes
    finally:
        segments.read_range = read_range


def bucket(flags: argparse.Namespace) -> list[bool]:
    """The rows of `base`, on the articles thirty times over. The emulator shares the two cores."""
    with tempfile.TemporaryDirectory() as scratch, emulator.running() as address:
        os.environ.update(STORAGE_EMULATOR_HOST=address, JBERT_CACHE=f"{scratch}/cache")
        repeated_store(store := Path(scratch, "store"), flags.data / "wikipedia", 30)
        buckets.upload(store, to_path("gs://bucket/store"), files_in(store))
        size = sum(path.stat().st_size for path in store.glob("*.bin"))
        emulator.set_latency(address, 0.03)
        settings = {"data.tokenizer": None, "data.order": "blocks"}
        stage, local, _ = make_run("base", settings | {"data.train": store}).dataset.stage_data[0]
        with counting_reads() as sizes:
            started = time.perf_counter()
            _, remote, _ = make_run("base", settings | {"data.train": "gs://bucket/store"}).dataset.stage_data[0]
            batches = [remote(stage.rows(0))]
            report(f"to the first batch of a store of {size / 1e6:,.0f} MB", f"{time.perf_counter() - started:.1f} s")
            started, held, steps = time.perf_counter(), 0, 1500
            for step in range(1, steps):
                batch = remote(stage.rows(step))
                if step % 100 == 0:
                    batches.append(batch)
                    held = max(held, remote.sources[0].bytes_held())  # type: ignore[attr-defined]
            tokens = steps * stage.batch_size * stage.seq_len
            rate, read = tokens / (time.perf_counter() - started), sum(sizes)
        expected = [local(stage.rows(step)) for step in range(0, steps, 100)]
        on_disk = sum(path.stat().st_size for path in Path(scratch).glob("cache/**/*") if path.is_file())
    same = all(jax.tree.leaves(jax.tree.map(np.array_equal, batches, expected)))
    return [
        report(f"{len(batches)} batches equal the local store's", str(same), "True", same),
        report("tokens a second", f"{rate:,.0f}", "2,000,000", rate >= 2e6),
        report("bytes read over those of the rows' tokens", f"{read / (2 * tokens):.2f}", "2", read <= 4 * tokens),
        report(
            "held in memory and on disk", f"{(held + on_disk) / 1e6:.0f} MB", "a tenth", held + on_disk <= size / 10
        ),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="for `speed`, a Python that has what crawl_peer.py names")
    sys.exit(run_parts(parser, [duplicates, exclusion, languages, speed, tenfold, bucket]))
