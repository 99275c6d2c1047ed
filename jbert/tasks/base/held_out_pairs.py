"""Held-out pairs: the loss on them, and the scores of what the model writes for their sources."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from jbert.config import Config
from jbert.data.parallel.encoding import PairRules, with_prefix
from jbert.data.parallel.files import PairFiles
from jbert.data.parallel.pairs import Pair
from jbert.data.rows.pair_rows import pair_batch
from jbert.data.rows.sequences import pack_rows
from jbert.models.encoder_decoder import encoder_decoder, start_id
from jbert.models.generation import Decoding
from jbert.models.generation_batches import BatchGenerator, Prompt
from jbert.scoring.generated import generated_metrics, main_scores
from jbert.tasks.base.held_out import summed_stats
from jbert.tasks.base.task import Setup
from jbert.training.step import Trainer
from jbert.types import Batch, Params, means


class PairSet(NamedTuple):
    """One direction's held-out pairs."""

    files: PairFiles
    rules: PairRules
    pairs: Sequence[Pair]


class HeldOutPairs:
    """The overall metrics are the means over the directions."""

    def __init__(self, sets: Sequence[PairSet], config: Config, setup: Setup, mesh: Mesh) -> None:
        self._sets, self._config, self._tokenizer = sets, config, setup.tokenizer
        self._lengths = setup.seq_len, setup.target_length or setup.seq_len
        self._start = start_id(setup.architecture, setup.tokenizer)
        self._generate = BatchGenerator(encoder_decoder(setup.architecture, setup.vocab_size, setup.compute), mesh)

    def __call__(self, trainer: Trainer, params: Params) -> dict[str, float]:
        metrics = {}
        for own in self._sets:
            batches = self._batches(own, self._config.train.batch_size // trainer.micro_batches)
            metrics[own.files.name] = self._scores(params, own) | means(summed_stats(trainer, params, batches))
        shared = [key for key in next(iter(metrics.values())) if all(key in own for own in metrics.values())]
        line = {f"eval/{key}": float(np.mean([own[key] for own in metrics.values()])) for key in shared}
        if len(metrics) > 1:
            line |= {f"eval/{name}/{key}": value for name in metrics for key, value in metrics[name].items()}
        return line

    def _batches(self, own: PairSet, count: int) -> Iterator[Batch]:
        """Of the pairs that could be trained on. All of them count in the scores."""
        pairs = [each[:2] for each in own.rules.encode(own.pairs, self._tokenizer, Counter())]
        pairs = [(source, target) for source, target in pairs if len(target) <= self._lengths[1]]
        rows = [[pairs[n] for n in row] for row in pack_rows([(len(a), len(b)) for a, b in pairs], *self._lengths)]
        rows += [[]] * (-len(rows) % count)
        for first in range(0, len(rows), count):
            yield pair_batch(rows[first : first + count], self._lengths, self._start)

    def _scores(self, params: Params, own: PairSet) -> dict[str, float]:
        tokenizer, frame, config = self._tokenizer, self._tokenizer.frame, self._config.seq2seq
        room = frame.room(self._lengths[0])
        sources = tokenizer.first_ids_of([with_prefix(own.rules.prefix, pair.source) for pair in own.pairs], room)
        prompts = [
            Prompt([self._start], self._lengths[1], source=[*frame.before, *ids[:room], *frame.after])
            for ids in sources
        ]
        decoding = Decoding(
            tokenizer.size, (tokenizer.end_id,), beams=config.beams, length_penalty=config.length_penalty
        )
        texts = list(map(tokenizer.text_of, self._generate(params, prompts, decoding)))
        language = own.files.direction and own.files.direction.target
        references = [pair.targets for pair in own.pairs]
        return main_scores(generated_metrics(texts, references, language, not self._config.is_translation))
