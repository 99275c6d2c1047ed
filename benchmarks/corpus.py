"""On a folder of files: `vocab` and `prepare` beside the `tokenizers` library, and a store of 3 billion tokens.

Commands run as a user runs them, so their times include start-up. It needs Linux, and 2 GB of scratch space.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tokenizers

from benchmarks.common import measured, report
from jbert.config import ReadConfig
from jbert.config.sections import PUBLISHED_VOCABULARY
from jbert.data.corpus.store import MANIFEST
from jbert.data.readers.reader import Reader
from jbert.data.sources.find import find_files
from jbert.storage.files import read_json, write_json
from jbert.tokenizer import load_tokenizer
from jbert.tokenizer.markers import SPECIAL_TOKENS

VOCAB_SIZE = 16_000

PEAK_MEMORY = """
import atexit, re, sys
atexit.register(lambda: print(*re.findall(r"(?:VmHWM|RssFile):\\s+(\\d+)", open("/proc/self/status").read())))
"""
COMMAND = "from jbert.cli import main; sys.exit(main())"
FIRST_BATCH = """
from benchmarks.common import make_run
stage, rows, _ = make_run("base", {"data.train": sys.argv[1], "data.tokenizer": None}).dataset.stage_data[0]
assert rows(stage.rows(int(sys.argv[2]))).tokens.segment_ids.any(axis=1).all()
"""


def measure(code: str, *arguments: object) -> tuple[float, float, float]:
    """A new process's seconds, its peak resident megabytes, and how many of those are the system's file cache."""
    started = time.perf_counter()
    command = [sys.executable, "-c", PEAK_MEMORY + code, *map(str, arguments)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    peak, mapped = (int(kilobytes) / 1024 for kilobytes in output.split()[-2:])
    return time.perf_counter() - started, peak, mapped


def paragraphs(paths: list[str]) -> list[str]:
    reader = Reader(ReadConfig())
    return [line for file in find_files(paths) for text in reader.documents(file) for line in text.split("\n")]


def vocabulary(files: list[str], scratch: Path) -> list[bool]:
    train, held_out = files[: -max(len(files) // 10, 1)], paragraphs(files[-max(len(files) // 10, 1) :])
    seconds, *_ = measure(COMMAND, "vocab", "--input", *files, f"--output={scratch / 'all'}", f"--size={VOCAB_SIZE}")
    measure(COMMAND, "vocab", "--input", *train, f"--output={scratch / 'ours'}", f"--size={VOCAB_SIZE}")
    ours, theirs = (tokenizers.Tokenizer.from_file(str(scratch / "ours" / "tokenizer.json")) for _ in range(2))
    special = list(SPECIAL_TOKENS.values())
    trainer = tokenizers.trainers.WordPieceTrainer(vocab_size=VOCAB_SIZE, special_tokens=special, show_progress=False)
    theirs.train_from_iterator(paragraphs(train), trainer)

    pieces = []
    for name, tokenizer in [("jbert", ours), ("tokenizers", theirs)]:
        ids = np.concatenate([each.ids for each in tokenizer.encode_batch_fast(held_out, add_special_tokens=False)])
        unknown = (ids == tokenizer.token_to_id("[UNK]")).sum()
        report(f"held-out pieces, {name} ({tokenizer.get_vocab_size():,})", f"{len(ids):,} ({unknown} unknown)")
        pieces.append(len(ids))
    ratio = pieces[0] / pieces[1]
    return [
        report(f"learning {VOCAB_SIZE:,} pieces from every file", f"{seconds:.0f} s", "60 s", seconds < 60),
        report("held-out pieces, jbert over tokenizers", f"{ratio:.4f}", "1.01", ratio <= 1.01),
    ]


def preparing(files: list[str], scratch: Path) -> list[bool]:
    flags = [sys.executable, "-m", "jbert", "prepare", f"--tokenizer={scratch / 'tokenizer'}"]
    texts, bare = paragraphs(files), tokenizers.Tokenizer.from_file(str(scratch / "tokenizer" / "tokenizer.json"))
    rounds = []
    for _ in range(3):
        shutil.rmtree(scratch / "store", ignore_errors=True)
        ours, megabytes = measured(*flags, "--input", *files, f"--output={scratch / 'store'}")
        started = time.perf_counter()
        for start in range(0, len(texts), 4096):
            bare.encode_batch_fast(texts[start : start + 4096], add_special_tokens=False)
        rounds.append((ours, time.perf_counter() - started))
        report("prepare; encode_batch_fast of the text in memory", "{:.1f} s; {:.1f} s".format(*rounds[-1]))
    seconds, bare_seconds = np.median(rounds, axis=0)
    report("prepare's largest process", f"{megabytes:.0f} MB")

    (scratch / "tenfold").mkdir()
    for number, path in enumerate(files * 10):
        (scratch / "tenfold" / f"{number}-{Path(path).name}").symlink_to(Path(path).resolve())
    long, peak = measured(*flags, f"--input={scratch / 'tenfold'}", f"--output={scratch / 'tenfold-store'}")
    return [
        report("prepare's speed over bare", f"{bare_seconds / seconds:.0%}", "90%", bare_seconds / seconds >= 0.9),
        report("ten times the corpus: time", f"{long / seconds:.1f} times", "11", long <= 11 * seconds),
        report("ten times the corpus: peak memory", f"{peak:.0f} MB", "1 GB", peak < 1000),
    ]


def huge_store(scratch: Path, tokens: int = 3 * 10**9, sentence: int = 25, document: int = 20) -> list[bool]:
    """A real store's manifest over synthetic offsets. The tokens are a sparse file of zeros."""
    folder, sentences = scratch / "huge", tokens // sentence
    shutil.copytree(scratch / "store", folder)
    documents = sentences // document
    with (folder / "sentences.bin").open("wb") as file:
        for start in range(0, sentences + 1, 10**7):
            (sentence * np.arange(start, min(start + 10**7, sentences + 1))).tofile(file)
    (document * np.arange(documents + 1)).tofile(folder / "documents.bin")
    os.truncate(folder / "hashes.bin", 8 * documents)
    os.truncate(folder / "tokens.bin", 2 * tokens)
    sizes = {"tokens": tokens, "sentences": sentences, "documents": documents, "train_documents": documents - 1000}
    write_json(folder / MANIFEST, read_json(folder / MANIFEST) | sizes)

    def first_batch(store: Path, step: int) -> tuple[float, float, str]:
        seconds, peak, mapped = measure(FIRST_BATCH, store, step)
        return seconds, peak - mapped, f"{seconds:.1f} s, {peak - mapped:.0f} MB own + {mapped:.0f} MB of file cache"

    small_seconds, small_own, figure = first_batch(scratch / "store", 0)
    report("start to first batch, the corpus's own store", figure)
    held = []
    for step in (0, 899_999):
        seconds, own, figure = first_batch(folder, step)
        flat = seconds < small_seconds + 5 and own < small_own + 50
        label = f"start to first batch, 3 billion tokens, step {step:,}"
        held.append(report(label, figure, "within 5 s and 50 MB of own memory", flat))
    return held


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--tokenizer", default=PUBLISHED_VOCABULARY)
    flags = parser.parse_args()
    files = [file.path for file in find_files([flags.corpus])]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["JBERT_CACHE"] = str(scratch / "cache")
        load_tokenizer(flags.tokenizer).save(scratch / "tokenizer")
        held = preparing(files, scratch) + huge_store(scratch) + vocabulary(files, scratch)
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
