"""T5 and BART beside Transformers, and what the miniature Transformer and a fine-tuned T5 learn."""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

import jbert
from benchmarks.common import report, run_parts
from benchmarks.decoders import in_turns
from jbert import metrics
from jbert.config import FieldConfig
from jbert.config.loading import read_config_file
from jbert.config.values import parse_directions
from jbert.data.parallel.pairs import Pair, Pairs, by_direction, find_with_prefixes
from jbert.data.sentences import split_sentences
from jbert.runs.fit import fit

T5, BART = "google-t5/t5-small", "facebook/bart-large-cnn"
_PREFIX, _MOST_TOKENS, _THEIR_BATCH = "translate English to German: ", 128, 16


def pairs_of(path: Path, *directions: str) -> list[Pair]:
    (files,) = by_direction(find_with_prefixes([str(path)]), parse_directions(directions))
    return list(Pairs(files, FieldConfig()))


def their_generator(name: str) -> Callable[..., list[str]]:
    """In batches of like lengths, as jbert takes them."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, clean_up_tokenization_spaces=False)

    def generate(texts: list[str], **settings: Any) -> list[str]:
        ordered, found = sorted(texts, key=lambda text: len(tokenizer.encode(text))), {}
        for first in range(0, len(texts), _THEIR_BATCH):
            some = ordered[first : first + _THEIR_BATCH]
            ids = model.generate(**tokenizer(some, padding=True, return_tensors="pt"), **settings)
            found |= dict(zip(some, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True))
        return [found[text].strip() for text in texts]

    return generate


def news(data: Path, count: int) -> list[str]:
    return [_PREFIX + pair.source for pair in pairs_of(data / "wmt14/newstest2014", "en-de")[:count]]


def report_equal(label: str, ours: list[str], theirs: list[str]) -> bool:
    same = sum(one == other for one, other in zip(ours, theirs, strict=True))
    return report(f"{label}: the same texts", f"{same} of {len(ours)}", "99%", same >= 0.99 * len(ours))


def same_text(flags: argparse.Namespace) -> list[bool]:
    texts = news(flags.data, 300)
    ours, theirs = jbert.load(T5).generate(texts, _MOST_TOKENS), their_generator(T5)(texts, max_new_tokens=_MOST_TOKENS)
    held = [report_equal("T5, greedy", ours, theirs)]
    texts = [pair.source for pair in pairs_of(flags.data / "scitldr/dev.jsonl.gz")[:3]]
    return [*held, report_equal("BART", jbert.load(BART).generate(texts), their_generator(BART)(texts))]


def beam_search(flags: argparse.Namespace) -> list[bool]:
    ours, theirs, texts = jbert.load(T5), their_generator(T5), news(flags.data, flags.lines)
    found: dict[str, list[str]] = {}
    runs = {
        "jbert": lambda: found.update(ours=ours.generate(texts, _MOST_TOKENS, beams=4)),
        "Transformers": lambda: found.update(theirs=theirs(texts, max_new_tokens=_MOST_TOKENS, num_beams=4)),
    }
    seconds = in_turns(runs, flags.rounds)
    report(f"{len(texts)} lines with 4 beams", ", ".join(f"{name} {own:.1f} s" for name, own in seconds.items()))
    ratio = seconds["Transformers"] / seconds["jbert"]
    return [
        report_equal("T5, 4 beams", **found),
        report("jbert over Transformers", f"{ratio:.2f}", "1.5", ratio >= 1.5),
    ]


def trained(flags: argparse.Namespace, name: str, config: str, settings: dict[str, Any]) -> jbert.Model:
    started = time.monotonic()
    fit(read_config_file(config, settings), flags.results / name)
    report(f"minutes that {name} took", f"{(time.monotonic() - started) / 60:.1f}")
    return jbert.load(flags.results / name)


def multi30k(flags: argparse.Namespace) -> list[bool]:
    """Held-out training pairs pick the checkpoint, so that `val` has no part in the run."""
    model = trained(
        flags, "en-de", "mini/transformer", {"data.train": flags.data / "multi30k/train", "data.directions": "en-de"}
    )
    pairs = pairs_of(flags.data / "multi30k/val", "en-de")
    scores = metrics.bleu(model.generate([pair.source for pair in pairs]), [pair.targets for pair in pairs])
    return [
        report(f"BLEU on val, {scores.settings['signature']}", f"{scores['bleu']:.3f}", "0.31", scores["bleu"] >= 0.31)
    ]


def zero_shot(flags: argparse.Namespace) -> list[bool]:
    """A text's language is the one whose training captions have the most of its words."""
    settings = {"data.train": flags.data / "multi30k/train", "data.directions": "en-de,de-en,en-fr,fr-en"}
    model = trained(flags, "many", "mini/transformer", settings | {"seq2seq.beams": 1, "train.eval_every": 10**6})
    pairs = pairs_of(flags.data / "multi30k/val", "de-fr")
    sources, references = [pair.source for pair in pairs], [pair.targets for pair in pairs]
    texts = model.generate(sources, to="fr", beams=4)
    words = {
        source: {
            word
            for pair in pairs_of(flags.data / "multi30k/train", f"{source}-{other}")
            for word in pair.source.split()
        }
        for source, other in {"en": "de", "de": "fr", "fr": "en"}.items()
    }
    languages = [max(words, key=lambda name: len(words[name].intersection(text.split()))) for text in texts]
    report("in French", f"{languages.count('fr') / len(texts):.1%}")
    ours, copied = (metrics.bleu(own, references)["bleu"] for own in (texts, sources))
    return [
        report("BLEU from German to French", f"{ours:.3f}", f"0.05 over copying's {copied:.3f}", ours >= copied + 0.05)
    ]


def summaries(flags: argparse.Namespace) -> list[bool]:
    """One epoch, and greedy texts for the test set, which the run never reads."""
    settings = {"init": T5, "data.train": flags.data / "scitldr/train.jsonl.gz", "finetune.epochs": 1}
    tuned = trained(
        flags, "scitldr", "finetune/seq2seq", settings | {"seq2seq.prefix": "summarize:", "seq2seq.beams": 1}
    )
    pairs = pairs_of(flags.data / "scitldr/test.jsonl.gz")
    sources = [pair.source for pair in pairs]
    systems = {
        "the first sentence": [split_sentences(source)[0] for source in sources],
        "untuned": jbert.load(T5).generate(sources, 64, prefix="summarize:"),
        "fine-tuned": tuned.generate(sources, 64),
    }
    *others, ours = (metrics.rouge(texts, [pair.targets for pair in pairs])["rouge1"] for texts in systems.values())
    return [
        report(f"ROUGE-1 beside {name}", f"{ours:.3f}", f"over {other:.3f}", ours > other)
        for name, other in zip(systems, others, strict=False)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=300, help="that beam search is timed on")
    sys.exit(run_parts(parser, [same_text, beam_search, multi30k, zero_shot, summaries]))
