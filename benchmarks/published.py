"""Check published models against Transformers, and against the scores that it gives them."""

import argparse
import functools
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

import jbert
from benchmarks.common import report
from jbert.config import FieldConfig
from jbert.data.sources.find import find_files
from jbert.families import family_of
from jbert.families.naming import Naming
from jbert.inference.ensemble import Ensemble
from jbert.interop.tensor_files import read_tensors
from jbert.storage import hub

BASE = "google-bert/bert-base-uncased"
ENCODERS = [
    "google/bert_uncased_L-2_H-128_A-2",
    BASE,
    "google-bert/bert-base-cased",
    "google-bert/bert-base-multilingual-cased",
]
SUCCESSORS = [
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "albert/albert-base-v2",
    "answerdotai/ModernBERT-base",
]
# Transformers uses these for padding or not at all, and jbert does not keep them: see docs/families.md.
KNOWN_CHANGES = {
    "FacebookAI/roberta-base": ["embeddings.position_embeddings.weight"],
    "FacebookAI/xlm-roberta-base": ["embeddings.position_embeddings.weight"],
    "albert/albert-base-v2": ["predictions.bias"],
}

# Each figure is what Transformers 5.27 gives, with its tolerance.
FINE_TUNED = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        "glue/SST-2/dev.tsv",
        {"accuracy": (794 / 872, 1e-9)},
    ),
    "dslim/bert-base-NER": ("conll2003/eng.testb", {"f1": (0.9129, 0.002)}),
    "distilbert/distilbert-base-cased-distilled-squad": (
        "squad/xquad.en.json",
        {"exact_match": (0.7, 0.01), "f1": (0.815, 0.01)},
    ),
}


def imports(names: list[str], data: Path) -> list[bool]:
    files = [path.read_text().splitlines() for path in sorted((data / "udhr").glob("*.txt"))]
    lines, held = [line for file in files for line in file], []
    sample = [max(file[:9], key=len) for file in files[::3]]
    for name in names:
        model, tokenizer = jbert.load(name), transformers.AutoTokenizer.from_pretrained(name)
        same = sum(
            model.tokenizer.encode(line) == ids for line, ids in zip(lines, tokenizer(lines)["input_ids"], strict=True)
        )
        held.append(report(f"{name}: lines with equal ids", f"{same:,}", f"{len(lines):,}", same == len(lines)))
        inputs = tokenizer(sample, sample[::-1], padding=True, truncation=True, max_length=96, return_tensors="pt")
        held += [*same_outputs(model, name, inputs), same_tensors(model, name)]
    return held


def same_outputs(model: jbert.Model, name: str, inputs: transformers.BatchEncoding) -> list[bool]:
    """Some models magnify float32's rounding to more than 1e-4. Float64 tells that from a difference in the sums."""
    rows, real = {key: rows.numpy() for key, rows in inputs.items()}, inputs["attention_mask"].numpy() > 0
    reference, ours, theirs = transformers.AutoModelForMaskedLM.from_pretrained(name), [], []
    for bits in (32, 64):
        with torch.no_grad():
            found = reference.to(getattr(torch, f"float{bits}"))(**inputs, output_hidden_states=True)
        theirs.append({"last_hidden_state": found.hidden_states[-1].numpy(), "logits": found.logits.numpy()})
        # jbert has no setting for float64, so the name of its widest type is given that meaning.
        with jax.enable_x64(bits == 64), mock.patch.object(jnp, "float32", getattr(jnp, f"float{bits}")):
            params = jax.tree.map(lambda value: value.astype(jnp.float32), model.params)
            ours.append(jax.device_get(jax.jit(model.module.apply)({"params": params}, **rows)))
    held = []
    for key in theirs[0]:
        pairs = [*zip(ours, theirs, strict=True), theirs]
        single, double, rounding = (np.abs(one[key] - other[key])[real].max() for one, other in pairs)
        target = "" if name in SUCCESSORS else "1e-4"
        held.append(report(f"  {key}, largest difference", f"{single:.1e}", target, not target or single <= 1e-4))
        held.append(report("    with both in float64", f"{double:.1e}", "1e-4", double <= 1e-4))
        report("    between Transformers' own float32 and float64", f"{rounding:.1e}")
    return held


def same_tensors(model: jbert.Model, name: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        model.export(folder)
        bare = Naming(family_of(model.module.architecture), model.module.architecture).bare
        before, after = (
            {bare(key): value for key, value in read_tensors(find, name).items()}
            for find in (hub.on_hub(name), hub.in_folder(Path(folder)))
        )
    changed = [
        key for key, value in before.items() if "decoder" not in key and not np.array_equal(value, after.get(key))
    ]
    expected = KNOWN_CHANGES.get(name, [])
    label = "  tensors changed by import and export"
    return report(label, ", ".join(changed) or "none", ", ".join(expected) or "none", changed == expected)


def word_senses(data: Path) -> list[bool]:
    model = jbert.load(BASE)

    def similarities_and_truth(split: str, count: int | None) -> tuple[np.ndarray, np.ndarray]:
        rows, gold = (
            (data / f"wic/{split}/{split}.{kind}.txt").read_text().splitlines()[:count] for kind in ("data", "gold")
        )
        texts, spans = [], []
        for _, _, places, *sentences in (row.split("\t") for row in rows):
            for place, sentence in zip(map(int, places.split("-")), sentences, strict=True):
                words = sentence.split(" ")
                start = sum(len(word) + 1 for word in words[:place])
                texts.append(sentence)
                spans.append((start, start + len(words[place])))
        vectors = model.embed(texts, spans=spans)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return (vectors[::2] * vectors[1::2]).sum(axis=1), np.array(gold) == "T"

    train, dev = similarities_and_truth("train", 1000), similarities_and_truth("dev", None)
    threshold = max(np.arange(0, 1, 0.02), key=lambda threshold: np.mean((train[0] > threshold) == train[1]))
    accuracy = np.mean((dev[0] > threshold) == dev[1])
    return [
        report(
            f"word in context, at {threshold:.2f}", f"{accuracy:.4f}", "0.649 ± 0.005", abs(accuracy - 0.649) <= 0.005
        )
    ]


def fine_tuned(data: Path) -> list[bool]:
    held = []
    for name, (file, expected) in FINE_TUNED.items():
        figures = Ensemble([name]).evaluate(find_files([str(data / file)]), FieldConfig()).report
        for key, (value, margin) in expected.items():
            is_close = abs(figures[key] - value) <= margin
            held.append(
                report(
                    f"{name.partition('/')[2]}: {key}", f"{figures[key]:.4f}", f"{value:.4f} ± {margin:.3f}", is_close
                )
            )
    return held


def main() -> int:
    parts = {
        "imports": functools.partial(imports, ENCODERS),
        "successors": functools.partial(imports, SUCCESSORS),
        "senses": word_senses,
        "fine-tuned": fine_tuned,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds udhr/, wic/, glue/, conll2003/ and squad/")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    flags = parser.parse_args()
    held = [holds for name in flags.parts for holds in parts[name](flags.data)]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
