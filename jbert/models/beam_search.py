"""Beam search, with Transformers' rules for scoring a finished text and for stopping.

A prompt's beams are the tokens of one row, and share its cache: a mask says which slots belong to which beam.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jbert.models.generation import Decoding, Prompts, new_part, read_prompts
from jbert.models.network import Network
from jbert.nn.cache import Branches, Cache
from jbert.types import Params


class _State(NamedTuple):
    step: jax.Array
    texts: jax.Array  # [B, beams, L + steps]: each prompt, followed by the beam's tokens
    scores: jax.Array  # [B, beams]: their log probabilities, the best first
    allowed: jax.Array  # [B, beams, slots]
    finished_scores: jax.Array  # [B, beams]: of the best texts that have ended, divided by the length penalty
    best: jax.Array  # [B, L + steps]: the best text that has ended
    counts: jax.Array  # of its new tokens, without an end token
    is_open: jax.Array
    caches: list[Cache]


def beam_search(
    network: Network, decoding: Decoding, steps: int, params: Params, prompts: Prompts
) -> tuple[jax.Array, ...]:
    """Return the best text's new tokens, [B, steps], and how many of them are real in each row."""
    beams, rows, lengths = decoding.beams, jnp.arange(len(prompts.ids)), jnp.asarray(prompts.lengths)
    logits, caches, take_step = read_prompts(network, params, prompts, steps * beams)
    past_prompt = jnp.arange(caches[0].keys.shape[2]) - lengths[:, None]
    slot_positions = lengths[:, None] + jnp.where(past_prompt < 0, past_prompt, past_prompt // beams)

    def choose(state: _State, logits: jax.Array, caches: list[Cache]) -> _State:
        scores = decoding.constrained(jax.nn.log_softmax(logits), state.texts, state.step, prompts)
        # Keep enough candidates that the beams can go on even if each has an end token among its best.
        count = min(max(1 + len(decoding.end_ids), 2), logits.shape[-1]) * beams
        scores, chosen = jax.lax.top_k((scores + state.scores[..., None]).reshape(len(rows), -1), count)
        parents, ids = jnp.divmod(chosen, logits.shape[-1])
        texts = state.texts[rows[:, None], parents].at[rows, :, lengths + state.step].set(ids)
        step, is_end = state.step + 1, decoding.is_end(ids)
        ends = is_end | (step >= prompts.budgets)[:, None]

        finished = jnp.where(ends & state.is_open[:, None], scores / step**decoding.length_penalty, -jnp.inf)[:, :beams]
        winner, is_better = finished.argmax(axis=1), finished.max(axis=1) > state.finished_scores[:, 0]
        best = jnp.where(is_better[:, None], texts[rows, winner], state.best)
        counts = jnp.where(is_better, step - is_end[rows, winner], state.counts)
        finished, _ = jax.lax.top_k(jnp.concatenate([state.finished_scores, finished], axis=1), beams)

        scores, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, scores), beams)
        allowed = state.allowed[rows[:, None], parents[rows[:, None], kept]]
        allowed |= past_prompt[:, None] == state.step * beams + jnp.arange(beams)[:, None]
        length = prompts.budgets if decoding.early_stopping == "never" and decoding.length_penalty > 0 else step
        is_open = state.is_open & (scores[:, 0] / length**decoding.length_penalty > finished[:, -1])
        if decoding.early_stopping is True:
            is_open &= jnp.isinf(finished[:, -1])
        return _State(step, texts[rows[:, None], kept], scores, allowed, finished, best, counts, is_open, caches)

    def one_more(state: _State) -> _State:
        last = lengths + state.step - 1
        branches = Branches(lengths + (state.step - 1) * beams, state.allowed, slot_positions)
        caches = [cache._replace(branches=branches) for cache in state.caches]
        logits, caches = take_step(state.texts[rows, :, last], last, caches)
        return choose(state, logits, [cache._replace(branches=None) for cache in caches])

    texts, no_scores = jnp.pad(prompts.ids, [(0, 0), (0, steps)]), jnp.full((len(rows), beams), -jnp.inf)
    state = _State(
        step=jnp.zeros((), int),
        texts=jnp.repeat(texts[:, None], beams, axis=1),
        scores=no_scores.at[:, 0].set(0),  # the beams are equal so far, and must not all choose the same token
        allowed=jnp.repeat(past_prompt[:, None] < 0, beams, axis=1),
        finished_scores=no_scores,
        best=texts,
        counts=jnp.zeros_like(rows),
        is_open=jnp.asarray(prompts.budgets > 0),
        caches=caches,
    )
    state = choose(state, jnp.repeat(logits, beams, axis=1), caches)
    state = jax.lax.while_loop(lambda state: state.is_open.any(), one_more, state)
    return new_part(state.best, prompts, steps), state.counts
