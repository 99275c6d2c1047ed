"""Held-out pairs: the loss on them, and the scores of what the model writes for their sources."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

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
from jbert.tasks.base.task import Setup
from jbert.training.held_out import HeldOut, HeldOutSet
from jbert.types import Batch, Params


class PairSet(NamedTuple):
    """One direction's held-out pairs."""

    files: PairFiles
    rules: PairRules
    pairs: Sequence[Pair]


def held_out_pairs(
    sets: Sequence[PairSet], config: Config, setup: Setup, lengths: tuple[int, int], mesh: Mesh
) -> HeldOut:
    """Return the evaluator. `lengths` are those of the sources' and the targets' rows. All directions count alike."""
    tokenizer, frame, start = setup.tokenizer, setup.tokenizer.frame, start_id(setup.architecture, setup.tokenizer)
    generate = BatchGenerator(encoder_decoder(setup.architecture, setup.vocab_size, setup.compute), mesh)
    beams, length_penalty = config.seq2seq.beams, config.seq2seq.length_penalty
    decoding = Decoding(tokenizer.size, (tokenizer.end_id,), beams=beams, length_penalty=length_penalty)

    def rows(held_out: PairSet) -> Batch:
        """The loss counts only the pairs that could be trained on, whereas the scores count all."""
        encoded = held_out.rules.encode(held_out.pairs, tokenizer, Counter())
        pairs = [(source, target) for source, target, *_ in encoded if len(target) <= lengths[1]]
        packed = pack_rows([(len(source), len(target)) for source, target in pairs], *lengths)
        return pair_batch([[pairs[number] for number in row] for row in packed], lengths, start)

    def score(held_out: PairSet, params: Params) -> dict[str, float]:
        room, texts = (
            frame.room(lengths[0]),
            [with_prefix(held_out.rules.prefix, pair.source) for pair in held_out.pairs],
        )
        sources = [[*frame.before, *ids[:room], *frame.after] for ids in tokenizer.first_ids_of(texts, room)]
        written = generate(params, [Prompt([start], lengths[1], source=source) for source in sources], decoding)
        language = held_out.files.direction and held_out.files.direction.target
        references = [pair.targets for pair in held_out.pairs]
        texts = list(map(tokenizer.text_of, written))
        return main_scores(generated_metrics(texts, references, language, not config.is_translation))

    by_name = {
        held_out.files.name: HeldOutSet(1, functools.partial(rows, held_out), score=functools.partial(score, held_out))
        for held_out in sets
    }
    return HeldOut(by_name, config.train.batch_size)
