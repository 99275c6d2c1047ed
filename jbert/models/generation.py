"""Add tokens to prompts, in one compiled loop over a key-value cache."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jbert.errors import UserError
from jbert.models.network import Network, padded_rows
from jbert.nn.cache import Cache, empty_caches
from jbert.types import Array, Params, Tokens

MOST_BEAMS = 128  # a prompt's beams share one row, whose attention grows with the square of their number


class Prompts(NamedTuple):
    """A batch of prompts, one in each row. An encoder-decoder's prompt is its start token."""

    ids: Array  # [B, L], padded at the end
    lengths: Array  # [B]
    budgets: Array  # [B]: the most tokens to add; 0 in a row that only fills the batch
    least: Array  # [B]: the fewest to add before an end token
    seeds: Array  # [B, 2], uint32
    source: Tokens | None = None


@dataclasses.dataclass(frozen=True)
class Decoding:
    """How the next token is chosen. Each setting works as it does in Transformers."""

    vocab_size: int  # no id from here on is chosen
    end_ids: tuple[int, ...] = ()
    temperature: float = 0.0  # at 0, the likeliest token is taken
    top_k: int = 0  # 0 is all
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram: int = 0
    banned_ids: tuple[int, ...] = ()
    forced_first: tuple[int, ...] = ()
    forced_last: tuple[int, ...] = ()  # one of these is chosen where the budget ends
    beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize: bool = False

    def __post_init__(self) -> None:
        if self.beams > MOST_BEAMS:
            raise UserError(f"{self.beams:,} beams are over the limit of {MOST_BEAMS}. Set beams to that, or fewer.")

    def constrained(self, scores: jax.Array, texts: jax.Array, step: jax.Array, prompts: Prompts) -> jax.Array:
        """Apply penalties and bans to the next token's scores, [B, beams, vocabulary], after `step` new tokens."""
        ids, lengths = jnp.arange(scores.shape[-1]), (prompts.lengths + step)[:, None, None]
        places = jnp.arange(texts.shape[-1])

        def is_one_of(chosen: tuple[int, ...]) -> jax.Array:
            return jnp.isin(ids, jnp.array(chosen, int))

        def occurs_at(is_selected: jax.Array) -> jax.Array:
            marked = jnp.where(is_selected, texts, len(ids))
            return jnp.put_along_axis(jnp.zeros(scores.shape, bool), marked, True, -1, inplace=False, mode="drop")

        if self.repetition_penalty != 1:
            penalised = jnp.where(scores < 0, scores * self.repetition_penalty, scores / self.repetition_penalty)
            scores = jnp.where(occurs_at(places < lengths), penalised, scores)
        is_banned = (ids >= self.vocab_size) | is_one_of(self.banned_ids)
        is_banned |= is_one_of(self.end_ids) & (step < prompts.least)[:, None, None]
        if 0 < self.no_repeat_ngram <= len(places):
            follows_the_same = (places >= self.no_repeat_ngram - 1) & (places < lengths)
            for back in range(1, self.no_repeat_ngram):
                follows_the_same &= jnp.roll(texts, back, -1) == jnp.take_along_axis(texts, lengths - back, -1, "clip")
            is_banned |= occurs_at(follows_the_same)
        scores = jnp.where(is_banned, -jnp.inf, scores)
        for forced, is_due in [(self.forced_first, lengths == 1), (self.forced_last, step == prompts.budgets - 1)]:
            if forced:
                scores = jnp.where(is_due.reshape(-1, 1, 1), jnp.where(is_one_of(forced), 0, -jnp.inf), scores)
        return jax.nn.log_softmax(scores) if self.renormalize else scores

    def choose(self, logits: jax.Array, keys: jax.Array) -> jax.Array:
        """Pick each row's next token. Each row samples with a separate key, so no row depends on another."""
        if not self.temperature:
            return logits.argmax(axis=-1)
        return jax.vmap(jax.random.categorical)(keys, self._truncated(logits / self.temperature))

    def is_end(self, ids: jax.Array) -> jax.Array:
        return jnp.isin(ids, jnp.array(self.end_ids, int))

    def _truncated(self, logits: jax.Array) -> jax.Array:
        """Keep only the `top_k` likeliest tokens, and of those the fewest whose probabilities reach `top_p`."""
        if not self.top_k and self.top_p == 1:
            return logits
        best, _ = jax.lax.top_k(logits, min(self.top_k or logits.shape[-1], logits.shape[-1]))
        if self.top_p < 1:
            shares = jax.nn.softmax(best)
            best = jnp.where(jnp.cumsum(shares, axis=-1) - shares < self.top_p, best, jnp.inf)
        return jnp.where(logits >= best.min(axis=-1, keepdims=True), logits, -jnp.inf)


Step = Callable[[jax.Array, jax.Array, list[Cache]], tuple[jax.Array, list[Cache]]]  # ids, [B, T], at a position, [B]


def read_prompts(network: Network, params: Params, prompts: Prompts, slots: int) -> tuple[jax.Array, list[Cache], Step]:
    """Return the first new token's logits, caches with `slots` free slots, and the function that takes a step."""
    network = network.clone(compute=dataclasses.replace(network.compute, scan=False, remat="off"))
    architecture, (rows, length) = network.architecture, prompts.ids.shape

    def run(tokens: Tokens, caches: list[Cache], *inputs: Any) -> Any:
        # Only padding, and rows that have ended, lie past the limit.
        tokens = tokens._replace(positions=jnp.clip(tokens.positions, 0, architecture.max_positions - 1))
        return network.apply({"params": params}, tokens, caches, *inputs, method="next_logits")

    def step(ids: jax.Array, position: jax.Array, caches: list[Cache]) -> Any:
        return run(padded_rows(ids)._replace(positions=jnp.broadcast_to(position[:, None], ids.shape)), caches)

    multiple = architecture.row_multiple or 1
    caches = empty_caches(architecture, network.compute, rows, -(-(length + slots) // multiple) * multiple)
    tokens = padded_rows(prompts.ids, (jnp.arange(length) < prompts.lengths[:, None]).astype(int))
    logits, caches = run(tokens, caches, jnp.maximum(prompts.lengths - 1, 0)[:, None], prompts.source)
    return logits, caches, step


def new_part(texts: jax.Array, prompts: Prompts, steps: int) -> jax.Array:
    return jnp.take_along_axis(texts, prompts.lengths[:, None] + jnp.arange(steps), axis=1)


class _State(NamedTuple):
    step: jax.Array
    texts: jax.Array  # [B, L + steps]: each prompt, followed by its new tokens
    counts: jax.Array  # of each row's new tokens, without an end token
    is_open: jax.Array
    caches: list[Cache]


def generate(
    network: Network, decoding: Decoding, steps: int, params: Params, prompts: Prompts
) -> tuple[jax.Array, ...]:
    """Return the new tokens, [B, steps], and how many of them are real in each row."""
    rows = jnp.arange(len(prompts.ids))
    row_keys = jax.vmap(lambda seeds: jax.random.fold_in(jax.random.key(seeds[0]), seeds[1]))(prompts.seeds)
    logits, caches, take_step = read_prompts(network, params, prompts, steps)

    def choose(state: _State, logits: jax.Array, caches: list[Cache]) -> _State:
        keys = jax.vmap(jax.random.fold_in, (0, None))(row_keys, state.step)
        chosen = decoding.choose(decoding.constrained(logits, state.texts[:, None], state.step, prompts)[:, 0], keys)
        is_added = state.is_open & ~decoding.is_end(chosen)
        counts, texts = state.counts + is_added, state.texts.at[rows, prompts.lengths + state.step].set(chosen)
        return _State(state.step + 1, texts, counts, is_added & (counts < prompts.budgets), caches)

    def one_more(state: _State) -> _State:
        last = prompts.lengths + state.step - 1
        return choose(state, *take_step(state.texts[rows, last, None], last, state.caches))

    texts = jnp.pad(prompts.ids, [(0, 0), (0, steps)])
    state = _State(jnp.zeros((), int), texts, jnp.zeros_like(rows), jnp.asarray(prompts.budgets > 0), caches)
    state = jax.lax.while_loop(lambda state: state.is_open.any(), one_more, choose(state, logits, caches))
    return new_part(state.texts, prompts, steps), state.counts
