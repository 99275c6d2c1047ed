"""Scores that need no fine-tuning: a long text's perplexity, and minimal pairs."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from jbert.config import FieldConfig
from jbert.data.corpus.chunks import batch_documents
from jbert.data.labelled.texts import read_texts
from jbert.data.readers.reader import Reader
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError
from jbert.inference.likelihood import Likelihoods
from jbert.inference.placed import PlacedModel
from jbert.inference.scoring_model import LoadedScoringModel
from jbert.progress import Progress
from jbert.scoring.intervals import means_of, with_intervals
from jbert.scoring.perplexity import log_likelihoods


def text_perplexity(
    model: PlacedModel, files: Sequence[SourceFile], config: FieldConfig, stride: int | None
) -> dict[str, Any]:
    """A plain file is one text, with all its white space; so is each record of a table."""
    likelihoods, reader = Likelihoods(model), Reader(config)
    if stride and stride > likelihoods.window:
        raise UserError(f"--stride={stride} would skip tokens. Pass at most {likelihoods.window}, the model's window.")
    total, tokens, words, size = 0.0, 0, 0, 0
    for texts in batch_documents(text for file in files for text in reader.whole_texts(file)):
        ids = model.tokenizer.ids_of(texts)
        count = sum(max(len(own) - likelihoods.given_tokens, 0) for own in ids)
        with Progress("Scoring", count * max(len(model.weights.codes), 1)) as progress:
            total -= likelihoods(ids, stride, lambda done: progress.advance(done, "")).sum()
        tokens += count
        words, size = words + sum(len(text.split()) for text in texts), size + sum(len(text.encode()) for text in texts)
    reader.log_account()
    if not tokens or not words:
        raise UserError(f"There is no text to score in {files[0].path}. Pass some.")
    return {
        "perplexity": math.exp(total / tokens),
        # Text without spaces has so few words that this may pass the largest number.
        "word_perplexity": math.exp(total / words) if total / words < 700 else None,
        "byte_perplexity": math.exp(total / size),
        "bits_per_byte": total / size / math.log(2),
        "tokens": tokens,
        "words": words,
        "bytes": size,
    }


def minimal_pairs(
    model: PlacedModel, files: Sequence[SourceFile], config: FieldConfig, resamples: int = 0
) -> dict[str, Any]:
    """The share of pairs whose acceptable sentence is the likelier, in all and in each file. A tie is wrong."""
    fields = dataclasses.replace(
        config, text_field=config.text_field or "sentence_good", pair_field=config.pair_field or "sentence_bad"
    )
    pairs = {
        PurePosixPath(file.name or file.path).with_suffix("").as_posix(): [
            (example.text, example.pair or "") for example in read_texts([file], fields, False)
        ]
        for file in files
    }
    if not (sentences := [text for own in pairs.values() for pair in own for text in pair]):
        raise UserError(f"{files[0].path} has no pairs. Pass BLiMP's files, or a table with the same two columns.")
    scoring = LoadedScoringModel(model)
    found = log_likelihoods(sentences, scoring)
    right = {name: [found[good][0] > found[bad][0] for good, bad in own] for name, own in pairs.items() if own}
    is_right = np.concatenate(list(right.values()))
    return {
        "accuracy": float(is_right.mean()),
        "examples": len(sentences) // 2,
        "scored_by": "likelihood" if scoring.is_decoder else "pseudo-likelihood",
        "files": {name: float(np.mean(own)) for name, own in right.items()},
        **with_intervals(means_of({"accuracy": is_right}), len(is_right), resamples),
    }
