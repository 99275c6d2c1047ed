"""Embedding models beside sentence-transformers: vectors, scores, training, and the memory of batches and of search."""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

import jbert
from benchmarks import common
from benchmarks.common import report, run_parts
from jbert.config import FieldConfig
from jbert.data.retrieval.beir import Beir, find_beir
from jbert.data.retrieval.documents import read_documents
from jbert.data.retrieval.matches import Match, read_matches
from jbert.data.sources.find import find_files
from jbert.inference.search import Settings, search_report
from jbert.loading.sources import load_weights
from jbert.training.records import read_metrics

TINY, MINI_LM = "google/bert_uncased_L-2_H-128_A-2", "sentence-transformers/all-MiniLM-L6-v2"
PUBLISHED = (MINI_LM, "sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2")
RATE, EPOCHS, BATCH_SIZE, LENGTH = 3e-4, 2, 64, 256  # but for the epochs, what `finetune/embed` chooses for BERT-Tiny


def scifact(data: Path) -> Beir:
    beir = find_beir([str(data / "scifact")])
    assert beir
    return beir


def triplets(data: Path) -> list[Match]:
    return read_matches(find_files([str(data / "snli/triplets_*.jsonl")]), FieldConfig()).examples


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_matches(path: Path, examples: Iterable[Match]) -> Path:
    names = "query", "positive", "negative"
    return write_rows(path, (dict(zip(names, (*own[1:3], *own.negatives), strict=False)) for own in examples))


def measured(*arguments: object) -> tuple[float, float]:
    """Of a module, with its memory in GB."""
    seconds, megabytes = common.measured(sys.executable, "-m", *arguments)
    return seconds, megabytes * 2**20 / 1e9


def train(workdir: Path, settings: dict[str, Any]) -> tuple[float, float]:
    overrides = (f"--config.{key}={value}" for key, value in ({"init": TINY} | settings).items())
    return measured("jbert.train", "--config=finetune/embed", f"--workdir={workdir}", *overrides)


def vectors(flags: argparse.Namespace) -> list[bool]:
    """The two longest abstracts, some others, sentences, and the Universal Declaration's start in each language."""
    abstracts = sorted((own.text for own in read_documents(scifact(flags.data).corpus, FieldConfig())), key=len)
    texts = [*abstracts[::1000], *abstracts[-2:], *(own.text for own in triplets(flags.data)[:100:10]), ""]
    texts += [path.read_text()[:100] for path in sorted((flags.data / "udhr").glob("*.txt"))]
    held = []
    for name in PUBLISHED:
        found = (ours := jbert.load(name)).encode(texts)
        with tempfile.TemporaryDirectory() as folder:
            ours.export(export := os.path.join(folder, "export"))
            for label, source in {name: name, "its export": export}.items():
                error = np.abs(found - SentenceTransformer(source, device="cpu").encode(texts, batch_size=4)).max()
                held.append(report(f"{label}, on {len(texts)} texts", f"{error:.1e}", "1e-5", error < 1e-5))
    return held


def scores(flags: argparse.Namespace) -> list[bool]:
    started = time.perf_counter()
    ours = search_report(load_weights(MINI_LM), [str(flags.data / "scifact")], FieldConfig(), Settings())
    report(f"jbert, in {time.perf_counter() - started:.0f} s", json.dumps(ours))
    queries, relevance, documents = (beir := scifact(flags.data)).collection(beir.qrels.test, FieldConfig())
    judged = {query.id: set(own) for query, own in zip(queries, relevance, strict=True)}
    evaluator, started = InformationRetrievalEvaluator(dict(queries), dict(documents()), judged), time.perf_counter()
    theirs = evaluator(SentenceTransformer(MINI_LM, device="cpu"))["cosine_ndcg@10"]
    report(f"sentence-transformers, in {time.perf_counter() - started:.0f} s", f"{theirs:.6f}")
    difference = ours["ndcg@10"] - theirs
    return [report("nDCG@10 less theirs", f"{difference:+.6f}", "±0.002", abs(difference) <= 0.002)]


def training(flags: argparse.Namespace) -> list[bool]:
    """Both train on every example, and their last weights are scored. jbert also evaluates and saves each epoch."""
    beir, held = scifact(flags.data), []
    cases = {
        "snli": (triplets(flags.data), "glue/STS-B/dev.tsv", "spearman"),
        "scifact": (beir.matches(beir.qrels.train, FieldConfig()).examples, "scifact", "ndcg@10"),
    }
    for name in flags.cases:
        examples, scored_on, metric = cases[name]
        found: dict[str, list[tuple[float, float]]] = {"jbert": [], "sentence-transformers": []}
        for seed, program in itertools.product(range(flags.rounds), found):
            with tempfile.TemporaryDirectory() as scratch:
                rows, output, step = write_matches(Path(scratch, "rows.jsonl"), examples), Path(scratch, "model"), None
                if program == "jbert":
                    some = write_matches(Path(scratch, "some.jsonl"), examples[:BATCH_SIZE])
                    settings = {"data.train": rows, "data.eval": some, "finetune.epochs": EPOCHS, "seed": seed}
                    seconds, _ = train(output, settings | {"data.keep_overlap": True})
                    step = read_metrics(output)[-1]["step"]
                else:
                    recipe = RATE, EPOCHS, BATCH_SIZE, LENGTH, seed
                    seconds, _ = measured("benchmarks.retrieval_peer", TINY, rows, output, *recipe)
                metrics = search_report(
                    load_weights(output, step), [str(flags.data / scored_on)], FieldConfig(), Settings()
                )
            found[program].append((metrics[metric], seconds))
            report(f"{name}, {program}, seed {seed}", f"{metrics[metric]:.4f} in {seconds:.0f} s")
        (ours, our_time), (theirs, their_time) = (
            map(statistics.median, zip(*own, strict=True)) for own in found.values()
        )
        held.append(report(f"{name}: median less theirs", f"{ours - theirs:+.4f}", "±0.01", abs(ours - theirs) <= 0.01))
        held.append(
            report(f"{name}: time over theirs", f"{our_time / their_time:.2f}", "2/3", our_time <= their_time * 2 / 3)
        )
    return held


def large_batch(flags: argparse.Namespace) -> list[bool]:
    """One step, of sentences, and of titles with their abstracts."""
    corpus = read_documents(scifact(flags.data).corpus, FieldConfig())
    cases = {
        "sentences": [own._replace(negatives=()) for own in triplets(flags.data)],
        "abstracts": [Match("", own.text[:100], own.text[100:]) for own in corpus],
    }
    held = []
    for name, examples in cases.items():
        with tempfile.TemporaryDirectory() as scratch:
            settings = {"data.train": write_matches(Path(scratch, "a.jsonl"), examples[:4096]), "train.steps": 1}
            settings |= {"data.eval": write_matches(Path(scratch, "b.jsonl"), examples[-64:]), "train.batch_size": 4096}
            seconds, memory = train(Path(scratch, "run"), settings | {"data.keep_overlap": True})
        held.append(report(f"4,096 pairs of {name}, in {seconds:.0f} s", f"{memory:.2f} GB", "under 4", memory < 4))
    return held


def search(flags: argparse.Namespace) -> list[bool]:
    """All of SciFact's queries, with BERT-Tiny, among the starts of its abstracts over and over."""
    beir, found = scifact(flags.data), []
    texts = [own.text[:200] for own in read_documents(beir.corpus, FieldConfig())]
    for count in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as scratch:
            rows = ({"_id": number, "text": f"{number} {texts[number % len(texts)]}"} for number in range(count))
            files = f"--corpus={write_rows(Path(scratch, 'a.jsonl'), rows)}", f"--queries={beir.queries[0].path}"
            found.append(measured("jbert", "search", f"--model={TINY}", *files, f"--output={scratch}/hits.jsonl"))
        report(f"{count:,} documents", "{:.0f} s, {:.2f} GB".format(*found[-1]))
    seconds, memory = np.divide(found[1], found[0])
    return [
        report("time", f"{seconds:.1f} times", "11", seconds <= 11),
        report("memory", f"{memory:.2f} times", "the same, to a tenth", memory <= 1.1),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=["snli", "scifact"], default=["snli", "scifact"])
    sys.exit(run_parts(parser, [vectors, scores, training, large_batch, search]))
