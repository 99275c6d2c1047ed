"""Embed, predict or generate for files of any size, a chunk at a time."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from jbert.config import FieldConfig
from jbert.config.values import Precision
from jbert.data.labelled.columns import TEXT_ALONE
from jbert.data.labelled.texts import TextExample, read_texts
from jbert.data.parallel.pairs import read_sources
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError
from jbert.inference.chunks import chunks, counted
from jbert.inference.embed import SentenceEncoder, Vectors, to_mix
from jbert.inference.ensemble import Ensemble
from jbert.inference.fill_mask import MaskFiller
from jbert.inference.generate import Generator, Request
from jbert.inference.likelihood import Likelihoods
from jbert.inference.placed import PlacedModel
from jbert.loading.sources import load_weights
from jbert.storage.outputs import write_records, write_vector_table, write_vectors
from jbert.tasks.classify import Classify

log = logging.getLogger(__name__)

Item = TypeVar("Item")

_PREDICTIONS = 5


def embed_files(
    source: str,
    files: Sequence[SourceFile],
    fields: FieldConfig,
    output: Path,
    layers: list[int],
    pooling: str,
    precision: Precision | None,
) -> int:
    model = PlacedModel(load_weights(source), precision)
    vectors, mix = Vectors(model), to_mix(layers, model.network.architecture.layers)
    if model.weights.recipe:
        log.warning(f"{model.name} has a recipe of its own for sentence vectors. For those, pass --pooling=model.")

    def embedded(texts: list[str]) -> Any:
        pooled = vectors.pooled(texts, mix, pooling)
        return pooled if pooling == "none" else np.array(pooled, np.float32)

    return _write_embeddings(files, fields, output, embedded, model.network.architecture.output_size)


def encode_files(
    source: str,
    files: Sequence[SourceFile],
    fields: FieldConfig,
    output: Path,
    precision: Precision | None,
    role: str | None,
    prompt: str | None,
    size: int | None,
) -> int:
    encoder = SentenceEncoder(PlacedModel(load_weights(source), precision))
    encode = functools.partial(encoder, prompt=encoder.prompt(role, prompt), size=size)
    count = _write_embeddings(files, fields, output, encode, encoder.width(size))
    encoder.log_cuts()
    return count


def _write_embeddings(
    files: Sequence[SourceFile], fields: FieldConfig, output: Path, embed: Callable[[list[str]], Any], width: int
) -> int:
    def embedded(examples: list[TextExample]) -> tuple[list[str | None], list[str], Any]:
        texts = [example.text for example in examples]
        return [example.id for example in examples], texts, embed(texts)

    blocks = map(embedded, chunks(_single_texts(files, fields, "to embed")))
    if output.suffix == ".npy":
        return write_vectors(output, (vectors for _, _, vectors in blocks), width)
    if output.suffix == ".parquet":
        return write_vector_table(output, blocks, width)
    pairs = (pair for ids, _, vectors in blocks for pair in zip(ids, vectors, strict=True))
    return write_records(output, ({"id": name, "embedding": values.tolist()} for name, values in pairs))


def predict_files(
    sources: Sequence[str],
    files: Sequence[SourceFile],
    fields: FieldConfig,
    precision: Precision | None,
    top: int | None,
    codes: Sequence[str] = (),
) -> Iterator[dict[str, Any]]:
    weights = list(map(load_weights, sources))
    if len(weights) == 1 and "lm" in weights[0].network.head_names:
        likelihoods = Likelihoods(PlacedModel(weights[0], precision))
        for chunk in chunks(_single_texts(files, fields)):
            results = likelihoods.attribute([example.text for example in chunk], codes, top)
            yield from ({"id": example.id} | result for example, result in zip(chunk, results, strict=True))
        return
    if codes:
        raise UserError("Only a decoder that is not fine-tuned attributes texts to codes. Leave out --codes.")
    if len(weights) == 1 and not weights[0].finetune.task:
        fill = MaskFiller(PlacedModel(weights[0], precision))
        for chunk in chunks(_single_texts(files, fields, "with the masks")):
            filled = fill([(example.place, example.text) for example in chunk], top or _PREDICTIONS)
            for example, masks in zip(chunk, filled, strict=True):
                yield {"id": example.id, "masks": [[guess._asdict() for guess in guesses] for guesses in masks]}
        return
    ensemble = Ensemble(weights, precision=precision, top_labels=top)
    if top and (not isinstance(ensemble.task, Classify) or weights[0].finetune.output == "number"):
        log.warning("--top has no effect on this model, whose predictions list no labels.")
    for example, prediction in ensemble.predict(_counted(ensemble.read(files, fields), files)):
        yield {"id": example.id} | prediction


def generate_files(
    source: str, files: Sequence[SourceFile], fields: FieldConfig, precision: Precision | None, request: Request
) -> Iterator[dict[str, Any]]:
    model = PlacedModel(load_weights(source), precision)
    generate = Generator(model, request)
    examples = read_sources(files, fields, model.weights.inputs) if model.network.architecture.decoder_layers else None
    for chunk in chunks(_counted(examples, files) if examples else _single_texts(files, fields)):
        texts = generate([(example.place, example.text) for example in chunk])
        yield from ({"id": example.id, "text": text} for example, text in zip(chunk, texts, strict=True))


def _single_texts(files: Sequence[SourceFile], fields: FieldConfig, which: str = "to read") -> Iterator[TextExample]:
    for example in _counted(read_texts(files, fields, False, TEXT_ALONE), files):
        if example.pair is not None:
            raise UserError(f"{example.place} holds two texts. Name the one {which} with --text-field.")
        yield example


def _counted(examples: Iterable[Item], files: Sequence[SourceFile]) -> Iterator[Item]:
    is_empty = True
    for example in counted(examples, "inputs"):
        is_empty = False
        yield example
    if is_empty:
        raise UserError(f"{files[0].path} has no inputs. Pass a file with a text on each line, or a table.")
