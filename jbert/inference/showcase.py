"""Fill a few masks in held-out sentences, or continue them, to show what a model has learnt."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jbert.config import MeshConfig
from jbert.data.corpus.corpora import HeldOutCorpus
from jbert.data.corpus.store import Corpus
from jbert.data.rows.causal import opening
from jbert.data.rows.packing import pack
from jbert.data.rows.pairs import NO_PAIR, Examples
from jbert.data.rows.sequences import printable
from jbert.distributed.mesh import make_mesh
from jbert.models.generation import Decoding
from jbert.models.generation_batches import BatchGenerator, Prompt
from jbert.models.network import Network
from jbert.tasks.base.task import Task
from jbert.tokenizer import Tokenizer
from jbert.types import Params

_SENTENCES, _PREDICTIONS = 4, 3
_SHORTEST, _LONGEST = 6, 24  # tokens
_PROMPTS, _PROMPT_TOKENS, _NEW_TOKENS = 3, 8, 32


def showcase(task: Task, params: Params, held_out: Sequence[HeldOutCorpus]) -> list[tuple[str, str]]:
    """Return a few texts, each with what the model makes of it."""
    for network, part in task.parts(params).values() if held_out else ():
        if "mlm" in network.head_names:
            return _fill_masks(network, part, task.tokenizer, held_out[0].corpus)
        if "lm" in network.head_names:
            return _continue_texts(network, part, task.tokenizer, held_out)
    return []


def _continue_texts(
    network: Network, params: Params, tokenizer: Tokenizer, held_out: Sequence[HeldOutCorpus]
) -> list[tuple[str, str]]:
    limit, prompts = network.architecture.max_positions, []
    for number in range(_PROMPTS):
        _, corpus, code = held_out[number % len(held_out)]
        first = corpus.sentences[corpus.documents[0] + corpus.sentence_count * number // _PROMPTS]
        ids = [*opening(tokenizer, code), *corpus.tokens[first : first + _PROMPT_TOKENS].tolist()]
        prompts.append(ids[: limit - 1])
    ends = () if tokenizer.special.end is None else (tokenizer.special.end,)
    # A small model's likeliest text soon repeats itself.
    decoding = Decoding(tokenizer.size, ends, temperature=0.7, top_k=40)
    generate = BatchGenerator(network, make_mesh(MeshConfig(), jax.local_devices()[:1]))
    added = generate(params, [Prompt(ids, min(_NEW_TOKENS, limit - len(ids))) for ids in prompts], decoding)
    return [
        (printable(tokenizer.decode(ids)), printable(f"… {tokenizer.continuation(ids, new).strip()}"))
        for ids, new in zip(prompts, added, strict=True)
    ]


def _fill_masks(network: Network, params: Params, tokenizer: Tokenizer, corpus: Corpus) -> list[tuple[str, str]]:
    bounds = corpus.sentences[corpus.documents[0] : corpus.documents[-1] + 1][:10_000]
    lengths = np.diff(bounds)
    random = np.random.default_rng(0)
    chosen = random.permutation(len(lengths))
    is_unsuitable = (lengths[chosen] < _SHORTEST) | (lengths[chosen] > _LONGEST)
    chosen = chosen[np.argsort(is_unsuitable, kind="stable")[:_SENTENCES]]

    seq_len = min(_LONGEST + 2, network.architecture.max_positions)
    starts, lengths = bounds[chosen, None], np.minimum(lengths[chosen, None], seq_len - 2)
    examples = Examples(starts, lengths, starts, np.zeros_like(lengths), np.full_like(lengths, NO_PAIR))
    batch = pack(examples, corpus.tokens, tokenizer, seq_len, None)

    # Prefer a word that is one token, as a reader can judge that.
    ids, rows = np.array(batch.tokens.ids), np.arange(len(chosen))
    is_word = np.array([piece.lstrip("▁Ġ").isalpha() for piece in tokenizer.pieces]) & tokenizer.starts_word
    suitability = 2.0 * tokenizer.is_ordinary[ids] + (is_word[ids] & tokenizer.starts_word[np.roll(ids, -1, axis=1)])
    positions = (suitability + random.random(ids.shape)).argmax(axis=1)
    answers = ids[rows, positions]
    ids[rows, positions] = tokenizer.mask_id

    batch = batch.with_ids(ids)._replace(target_positions={"mlm": positions[:, None]})
    network = network.clone(compute=dataclasses.replace(network.compute, attention="xla"))
    predict = jax.jit(lambda params, batch: jax.nn.softmax(network.logits(params, batch)["mlm"][:, 0]))
    probabilities, shown = np.asarray(predict(params, batch)), []
    for row, length, answer, shares in zip(ids, lengths[:, 0], answers, probabilities, strict=True):
        best = (f"{tokenizer.decode([index])} {shares[index]:.0%}" for index in np.argsort(-shares)[:_PREDICTIONS])
        guesses = f"{', '.join(best)}  (it was: {tokenizer.decode([answer])})"
        shown.append((tokenizer.decode(row[1 : 1 + length]), guesses))
    return shown
