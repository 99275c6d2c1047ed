"""BERTScore of one system with jbert and with bert-score in turn, and jbert's memory at ten times the segments."""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import jbert
from benchmarks.common import report

_MOST_GROWTH = 1.15


def peak_memory(model: str, layer: int | None, candidates: list[str], references: list[str], copies: int) -> float:
    """In MiB. Each copy of a text is numbered, or it would be encoded only once."""
    loaded = jbert.load(model)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading, which could hide that of scoring
    texts = ([f"{copy} {text}" for copy in range(copies) for text in side] for side in (candidates, references))
    jbert.metrics.bertscore(*texts, loaded, layer=layer)
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def compare_speed(model: str, candidates: list[str], references: list[str]) -> bool:
    import bert_score

    ours, started = jbert.load(model), time.perf_counter()
    found = jbert.metrics.bertscore(candidates, references, ours)
    our_seconds = time.perf_counter() - started

    theirs = bert_score.BERTScorer(model, num_layers=found.settings["layer"], device="cpu", use_fast_tokenizer=True)
    theirs._tokenizer.model_max_length = ours.module.architecture.max_positions  # it fails if the model states none
    started = time.perf_counter()
    expected = np.array(theirs.score(candidates, references))
    their_seconds = time.perf_counter() - started

    error, ratio = np.abs(np.array(list(found.segments.values())) - expected).max(), their_seconds / our_seconds
    report("segments", f"{len(candidates):,}, at layer {found.settings['layer']} of {model}")
    report("jbert, compilation included", f"{our_seconds:.1f} s")
    report("bert-score", f"{their_seconds:.1f} s")
    agrees = report("largest difference in a segment's P, R or F1", f"{error:.1e}", "1e-4", error < 1e-4)
    return report("jbert's speed over theirs", f"{ratio:.2f}", "1.00", ratio >= 1) and agrees


def compare_memory(model: str, layer: int | None, candidates: list[str], references: list[str]) -> bool:
    peaks = []
    for copies in (1, 10):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peaks.append(process.submit(peak_memory, model, layer, candidates, references, copies).result())
        report(f"peak memory for {copies * len(candidates):,} segments", f"{peaks[-1]:,.0f} MiB")
    growth = peaks[1] / peaks[0]
    return report("memory at ten times the segments", f"{growth:.2f} times", str(_MOST_GROWTH), growth <= _MOST_GROWTH)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", required=True, type=Path, help="a system's output, a segment on each line")
    parser.add_argument("--references", required=True, type=Path)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--memory-layer", type=int, help="a low layer holds as many vectors, and takes less time")
    parser.add_argument("--count", type=int, help="the first so many segments; default: all")
    flags = parser.parse_args()
    texts = [path.read_text("utf-8").rstrip("\n").split("\n") for path in (flags.candidates, flags.references)]
    candidates, references = (side[: flags.count] for side in texts)
    held = [
        compare_speed(flags.model, candidates, references),
        compare_memory(flags.model, flags.memory_layer, candidates, references),
    ]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
