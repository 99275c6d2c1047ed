"""The data of a pre-training task: corpora, as packed rows."""

import dataclasses
import functools
import logging
import zlib
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from jbert.config import Config
from jbert.data.corpus.codes import by_code
from jbert.data.corpus.corpora import (
    Corpora,
    HeldOutCorpus,
    Inputs,
    TrainingCorpus,
    check_stores,
    find_inputs,
    open_corpora,
    with_earlier_stores,
)
from jbert.data.corpus.segments import Segments
from jbert.data.corpus.store import Corpus, StoreHeader
from jbert.data.corpus.vocabulary import corpus_vocabulary
from jbert.data.readers.reader import Reader
from jbert.data.rows.blocks import BlockRows, CircleRows
from jbert.data.rows.causal import opening
from jbert.data.rows.mixing import MixedRows
from jbert.data.rows.sequences import SHOWN_EXAMPLES, show_tokens
from jbert.datasets.dataset import Context, Dataset, TaskData
from jbert.datasets.vocabulary_fit import check_fit, check_unknown
from jbert.errors import UserError
from jbert.tasks import task_of
from jbert.tasks.base.pretrain import PretrainTask
from jbert.tokenizer import Tokenizer
from jbert.tokenizer.words import words_of
from jbert.training.held_out import MAX_ROWS, ROWS_SEED, HeldOut, HeldOutSet
from jbert.training.loop import StageData
from jbert.training.stages import Stage
from jbert.types import Batch, Tokens

log = logging.getLogger(__name__)

_HIGH_UNKNOWN_RATE = 0.01
_MOST_TOKENS_PER_WORD = 15
_DIGESTED_TOKENS = 2**22


class CorpusData(TaskData):
    """Text files or token stores, mixed by weight."""

    def __init__(self, config: Config) -> None:
        self._inputs, self._reading = find_inputs(config), config.data
        self._is_fit_required = False

    @functools.cached_property
    def _coded_inputs(self) -> Inputs:
        return by_code(self._inputs, self._reading) if self._reading.code_field else self._inputs

    def given_tokenizer(self, config: Config) -> Tokenizer | None:
        """Return the tokenizer that the config names, or else a store's."""
        sources = [entry.source for entry in self._inputs.train + self._inputs.eval]
        stored = next((source.tokenizer for source in sources if isinstance(source, StoreHeader)), None)
        tokenizer = super().given_tokenizer(config) or stored
        # A new model learns to use type ids, even if the model that the tokenizer came from did not.
        return tokenizer and tokenizer.with_type_ids(True)

    def learn_tokenizer(self, config: Config) -> Tokenizer:
        files = [entry.source for entry in self._inputs.train if isinstance(entry.source, list)]
        weights = [entry.weight for entry in self._inputs.train]
        return corpus_vocabulary(files, weights, config.data, config.vocab).with_type_ids(True)

    def check(self, config: Config, tokenizer: Tokenizer | None) -> None:
        check_corpora(config, self._inputs, tokenizer, cast(type[PretrainTask], task_of(config)).pair_head(config))

    def check_vocabulary(self, config: Config, tokenizer: Tokenizer) -> None:
        """Judge the fit by a sample now, and by the whole text once that is tokenized."""
        self._is_fit_required = True
        for corpus in self._inputs.train:
            if config.source or config.data.tokenizer or isinstance(corpus.source, StoreHeader):  # or it was learnt
                check_fit(config, corpus, tokenizer)

    def complete_config(self, config: Config, tokenizer: Tokenizer) -> Config:
        """Put the control codes in the config, so that the model remembers them."""
        if not config.data.has_codes:
            return config
        codes = tuple(str(entry.code) for entry in self._coded_inputs.train)
        _check_codes(codes, tokenizer, config)
        return dataclasses.replace(config, data=dataclasses.replace(config.data, codes=codes))

    def open(self, context: Context) -> Dataset:
        config, task, reading = context.config, cast(PretrainTask, context.task), context.config.data
        if reading.code_field:  # `by_code` has rewritten the text as JSON lines
            reading = dataclasses.replace(reading, encoding=None, text_field=None, layout="lines")
        inputs = with_earlier_stores(self._coded_inputs, context.earlier_corpora, reading)
        corpora = open_corpora(
            dataclasses.replace(config, data=reading), inputs, task.tokenizer, task.pair_head(config)
        )
        if self._is_fit_required:
            for part in corpora.train:
                check_unknown(config, part.name, part.counts, task.tokenizer)
        if config.pretrain.whole_word:
            _check_words(corpora, self._is_fit_required)
        return corpus_dataset(config, task, context.stages, corpora)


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


def _check_words(corpora: Corpora, is_strict: bool) -> None:
    """Say where whole-word masking finds no words, and refuse words that are too long ever to be chosen."""
    words = words_of(corpora.tokenizer, corpora.log_frequencies())
    if not words.are_whole:
        log.warning(
            "Much of the text shows no borders between words, so there pretrain.whole_word masks single tokens. "
            "For whole words, put spaces between them, and learn the vocabulary from that text."
        )
    for part in corpora.train if is_strict else ():
        count = max(part.counts[words.starts].sum(), part.corpus.sentence_count)
        if (length := part.counts.sum() / count) > _MOST_TOKENS_PER_WORD:
            raise UserError(
                f"{part.name} has a space only every {length:.0f} tokens, so it has no words to mask whole. "
                "Pass --config.pretrain.whole_word=false."
            )


def check_corpora(config: Config, inputs: Inputs, tokenizer: Tokenizer | None, pair_head: str | None = None) -> None:
    """Check the stores, and read one document of each other corpus to find a wrong format, column or encoding."""
    if tokenizer:
        check_stores(inputs, tokenizer, pair_head)
    reader = Reader(config.data)
    for files in (entry.source for entry in inputs.train + inputs.eval if isinstance(entry.source, list)):
        if not any(next(reader.documents(file), None) for file in files):
            raise UserError(
                f"There is no text in {files[0].path}{' or the other files' * (len(files) > 1)}. Pass some."
            )


def corpus_dataset(config: Config, task: PretrainTask, stages: Sequence[Stage], corpora: Corpora) -> Dataset:
    log_frequencies, stage_data = corpora.log_frequencies(task.predicts_ends), []
    for stage_number, stage in enumerate(stages):
        sources = [_rows(task, part, stage, (config.seed, stage_number, n)) for n, part in enumerate(corpora.train)]
        sets = {
            name: HeldOutSet(
                part.weight,
                rows=functools.partial(_held_out_rows, task, part, stage, config.train.eval_batches),
                baseline=functools.partial(task.unigram_stats, log_frequencies=log_frequencies),
            )
            for name, part in corpora.held_out.items()
        }
        rows = MixedRows(sources, [part.weight for part in corpora.train])
        stage_data.append(StageData(stage, rows, HeldOut(sets, stage.batch_size)))
    _warn_of_unknown_tokens(config, corpora)
    held_out = [part.corpus.ids for part in corpora.held_out.values()]
    return Dataset(
        stage_data,
        _summary(corpora, stages),
        training_digests=[part.identity for part in corpora.train],
        held_out_digests=[f"{len(ids)}:{zlib.crc32(ids[:_DIGESTED_TOKENS].tobytes()):08x}" for ids in held_out],
        log_frequencies=log_frequencies,
        held_out_text=list(corpora.held_out.values()),
        preview=_preview(stage_data[0].rows(np.arange(SHOWN_EXAMPLES)).tokens, corpora.tokenizer),
    )


def _rows(
    task: PretrainTask, part: TrainingCorpus, stage: Stage, seed: tuple[int, ...]
) -> Callable[[np.ndarray], Batch]:
    def rows_of(corpus: Corpus, seed: tuple[int, ...]) -> CircleRows:
        return task.rows(corpus, stage.seq_len, seed, part.code)

    if isinstance(part.corpus, Segments):
        return BlockRows(part.corpus, rows_of, stage.batch_size, seed)
    return rows_of(part.corpus, seed)


def _held_out_rows(task: PretrainTask, part: HeldOutCorpus, stage: Stage, batches: int) -> Batch:
    rows = task.rows(part.corpus, stage.seq_len, ROWS_SEED, part.code)
    return rows(np.arange(min(rows.rows_per_epoch, batches * stage.batch_size, MAX_ROWS)))


def _preview(rows: Tokens, tokenizer: Tokenizer) -> list[tuple[str, str]]:
    """Show each row's first example, before it is masked."""
    examples = (ids[segments == 1] for ids, segments in zip(rows.ids, rows.segment_ids, strict=True))
    return [("example", show_tokens(tokenizer, ids)) for ids in examples]


def _warn_of_unknown_tokens(config: Config, corpora: Corpora) -> None:
    if (unknown := corpora.tokenizer.special.unk) is None:
        return
    for part in corpora.train:
        if (rate := part.counts[unknown] / np.sum(part.counts)) > _HIGH_UNKNOWN_RATE:
            fix = "Start from a model" if config.source else "Pass --config.data.tokenizer=None to learn one"
            log.warning(f"{rate:.1%} of {part.name} is [UNK] under this vocabulary. {fix} that fits the text.")


def _summary(corpora: Corpora, stages: Sequence[Stage]) -> list[tuple[str, str]]:
    rows = []
    for start, stop, seq_len, batch_size, *_ in stages:
        rows.append(("steps", f"{start + 1:,} to {stop:,} with batches of {batch_size:,} x {seq_len}"))
    tokens = sum(stage.tokens for stage in stages)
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
