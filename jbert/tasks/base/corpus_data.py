"""The data of a pre-training task: corpora, as packed rows."""

import dataclasses
import functools
import logging
import zlib
from collections.abc import Callable

import numpy as np
from jax.sharding import Mesh

from jbert.config import Config
from jbert.data.corpus.codes import by_code
from jbert.data.corpus.corpora import (
    Corpora,
    Inputs,
    TrainingCorpus,
    check_stores,
    choose_tokenizer,
    find_inputs,
    given_tokenizer,
    open_corpora,
    with_earlier_stores,
)
from jbert.data.corpus.segments import Segments
from jbert.data.corpus.store import Corpus
from jbert.data.readers.reader import Reader
from jbert.data.rows.blocks import BlockRows, CircleRows
from jbert.data.rows.causal import opening
from jbert.data.rows.corpus_rows import corpus_rows
from jbert.data.rows.mixing import MixedRows
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError
from jbert.tasks.base.held_out import HeldOut
from jbert.tasks.base.preview import SHOWN_EXAMPLES, show_tokens
from jbert.tasks.base.task import Dataset, Setup, TaskData
from jbert.tokenizer import Tokenizer
from jbert.training.loop import Stage
from jbert.training.phases import Phase, plan_phases
from jbert.types import Batch, Tokens

log = logging.getLogger(__name__)

_HIGH_UNKNOWN_RATE = 0.01
_DIGESTED_TOKENS = 2**22


class CorpusData(TaskData):
    """Text files or token stores, mixed by weight."""

    def __init__(self, config: Config) -> None:
        self._inputs, self._reading = find_inputs(config), config.data

    @functools.cached_property
    def _coded_inputs(self) -> Inputs:
        return by_code(self._inputs, self._reading) if self._reading.code_field else self._inputs

    def check(self, config: Config, tokenizer: Tokenizer | None) -> Tokenizer | None:
        if tokenizer := tokenizer or given_tokenizer(config, self._inputs):
            check_stores(config, self._inputs, tokenizer)
        for entry in self._inputs.train + self._inputs.eval:
            if isinstance(entry.source, list):
                _read_a_document(entry.source, config)
        return tokenizer

    def tokenizer(self, config: Config) -> Tokenizer:
        # A new model learns its own use of type ids, whatever the tokenizer's first model did.
        return choose_tokenizer(config, self._inputs).with_type_ids(True)

    def complete_config(self, config: Config, tokenizer: Tokenizer) -> Config:
        """The model must remember its control codes."""
        if not config.data.has_codes:
            return config
        codes = tuple(str(entry.code) for entry in self._coded_inputs.train)
        _check_codes(codes, tokenizer, config)
        return dataclasses.replace(config, data=dataclasses.replace(config.data, codes=codes))

    def open(self, config: Config, setup: Setup, mesh: Mesh, length_multiple: int) -> Dataset:
        reading = config.data
        if reading.code_field:  # the files by code are jbert's own
            reading = dataclasses.replace(reading, encoding=None, text_field=None, layout="lines")
        inputs = with_earlier_stores(self._coded_inputs, setup.earlier_corpora, reading)
        corpora = open_corpora(dataclasses.replace(config, data=reading), inputs, setup.tokenizer)
        return corpus_dataset(config, corpora)


def _check_codes(codes: tuple[str, ...], tokenizer: Tokenizer, config: Config) -> None:
    if config.data.codes not in ((), codes):
        raise UserError(f"data.code_field gives the codes {', '.join(codes)}, and data.codes has others. Unset that.")
    spellings: dict[tuple[int, ...], str] = {}
    for code in codes:
        ids = tuple(opening(tokenizer, code))
        if (other := spellings.setdefault(ids, code)) != code:
            raise UserError(f"The control codes `{other}` and `{code}` have the same tokens. Rename one.")
        if len(ids) > config.train.seq_len // 2:
            raise UserError(f"The control code `{code}` takes {len(ids)} tokens, over half of a row. Shorten it.")


def _read_a_document(files: list[SourceFile], config: Config) -> None:
    """Which shows a wrong format, column or encoding."""
    reader = Reader(config.data)
    if not any(next(reader.documents(file), None) for file in files):
        raise UserError(f"There is no text in {files[0].path}{' or the other files' * (len(files) > 1)}. Pass some.")


def corpus_dataset(config: Config, corpora: Corpora) -> Dataset:
    phases, stages = plan_phases(config.train), []
    for phase_number, phase in enumerate(phases):
        sources = [
            _rows(config, part, corpora.tokenizer, phase, (config.seed, phase_number, index))
            for index, part in enumerate(corpora.train)
        ]
        rows = MixedRows(sources, [part.weight for part in corpora.train])
        stages.append(Stage(phase, rows, HeldOut(corpora, config, phase)))
    _warn_of_unknown_tokens(config, corpora)
    held_out = [part.corpus for part in corpora.held_out.values()]
    return Dataset(
        stages,
        _summary(corpora, phases),
        training_digests=[part.identity for part in corpora.train],
        held_out_digests=[f"{len(own.ids)}:{zlib.crc32(own.ids[:_DIGESTED_TOKENS].tobytes()):08x}" for own in held_out],
        log_frequencies=corpora.log_frequencies(),
        held_out_text=list(corpora.held_out.values()),
        preview=_preview(stages[0].rows(np.arange(SHOWN_EXAMPLES)).tokens, corpora.tokenizer),
    )


def _rows(
    config: Config, part: TrainingCorpus, tokenizer: Tokenizer, phase: Phase, seed: tuple[int, ...]
) -> Callable[[np.ndarray], Batch]:
    def rows_of(corpus: Corpus, seed: tuple[int, ...]) -> CircleRows:
        return corpus_rows(config, corpus, tokenizer, phase.seq_len, seed, part.code)

    if isinstance(part.corpus, Segments):
        return BlockRows(part.corpus, rows_of, phase.batch_size, seed)
    return rows_of(part.corpus, seed)


def _preview(rows: Tokens, tokenizer: Tokenizer) -> list[tuple[str, str]]:
    """Each row's first example, before it is masked."""
    return [
        ("example", show_tokens(tokenizer, ids[own == 1])) for ids, own in zip(rows.ids, rows.segment_ids, strict=True)
    ]


def _warn_of_unknown_tokens(config: Config, corpora: Corpora) -> None:
    if (unknown := corpora.tokenizer.special.unk) is None:
        return
    for part in corpora.train:
        if (rate := part.counts[unknown] / np.sum(part.counts)) > _HIGH_UNKNOWN_RATE:
            fix = "Start from a model" if config.source else "Pass --config.data.tokenizer=None to learn one"
            log.warning(f"{rate:.1%} of {part.name} is [UNK] under this vocabulary. {fix} that fits the text.")


def _summary(corpora: Corpora, phases: list[Phase]) -> list[tuple[str, str]]:
    rows = []
    for start, stop, seq_len, batch_size in phases:
        rows.append(("steps", f"{start + 1:,} to {stop:,} with batches of {batch_size:,} x {seq_len}"))
    tokens = sum(phase.steps * phase.batch_size * phase.seq_len for phase in phases)
    rows.append(("tokens", f"{tokens:,} in the whole run"))
    for part in corpora.train:
        epochs = tokens * part.weight / sum(other.weight for other in corpora.train) / part.corpus.token_count
        digits = ",.0f" if epochs >= 100 else ".3g"
        order = ", read in blocks" if isinstance(part.corpus, Segments) else ""
        size = f"{part.corpus.token_count:,} tokens in {part.corpus.document_count:,} documents"
        rows.append(("corpus", f"{part.name}: {size}, about {epochs:{digits}} epochs{order}"))
    for name, (_, corpus, _) in corpora.held_out.items():
        rows.append(("held out", f"{name}: {len(corpus.ids):,} tokens in {corpus.document_count:,} documents"))
    return rows
