"""Choose and hide the tokens that the model must predict. This runs inside the jitted step."""

import jax
import jax.numpy as jnp
import numpy as np

from jbert.config import MlmConfig
from jbert.data.rows.pairs import MIN_EXAMPLE_LENGTH
from jbert.sharding import on_own_rows
from jbert.tokenizer import Tokenizer
from jbert.tokenizer.words import Words, words_of
from jbert.types import Array, Batch


def mask_row(
    config: MlmConfig, tokenizer: Tokenizer, starts_word: np.ndarray, ids: Array, segment_ids: Array, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Apply BERT's rule, and return the new ids and which tokens were chosen.

    Choose 15% of the tokens. Of those, 80% become [MASK], 10% become a random token, and 10% stay as they are.
    The config can change these shares.
    """
    choice_key, action_key, replacement_key = jax.random.split(key, 3)
    ordinary = jnp.asarray(tokenizer.is_ordinary)[ids] & (segment_ids > 0)  # neither special nor padding
    if config.whole_word or config.max_ngram > 1:
        chosen = _choose_words(config, starts_word, ids, ordinary, segment_ids, choice_key)
    else:
        chosen = _choose_tokens(config.mask_rate, ordinary, segment_ids, choice_key)

    action = jax.random.uniform(action_key, ids.shape)
    random_ids = jax.random.choice(replacement_key, np.flatnonzero(tokenizer.is_ordinary).astype(np.int32), ids.shape)
    is_changed = chosen & (action < 1 - config.kept_share)  # 90%
    is_masked = chosen & (action < 1 - config.kept_share - config.random_share)  # 80%
    return jnp.where(is_masked, tokenizer.mask_id, jnp.where(is_changed, random_ids, ids)), chosen


def _choose_tokens(rate: float, ordinary: jax.Array, segment_ids: Array, key: jax.Array) -> jax.Array:
    """Shuffle the tokens of each example in the row, and choose the first `rate` of its ordinary ones."""
    length = len(ordinary)
    order = jnp.lexsort((jax.random.bits(key, (length,)), segment_ids))
    ordinary, examples = ordinary[order], segment_ids[order]
    counts = jax.ops.segment_sum(ordinary.astype(jnp.int32), examples, length)
    ranks = jnp.cumsum(ordinary) - (jnp.cumsum(counts) - counts)[examples]
    budgets = jnp.asarray(target_counts(rate, length))[counts]
    return jnp.zeros(length, bool).at[order].set(ordinary & (ranks <= budgets[examples]))


def target_counts(rate: float, seq_len: int) -> np.ndarray:
    """Return how many targets an example gets, indexed by its number of ordinary tokens."""
    tokens = np.arange(seq_len + 1)
    return np.clip(np.floor(tokens * rate + 0.5 + 1e-9), np.minimum(tokens, 1), None).astype(np.int32)


def max_targets(rate: float, seq_len: int) -> int:
    """Return the most targets that a packed row can have: those of a row full of the most densely masked example."""
    lengths = np.maximum(np.arange(seq_len + 1) + 2, MIN_EXAMPLE_LENGTH)
    return int((target_counts(rate, seq_len) * seq_len // lengths).max())


class Masker:
    """Masks every row of a batch, and adds the chosen tokens to it as the MLM targets."""

    def __init__(self, config: MlmConfig, tokenizer: Tokenizer, log_frequencies: np.ndarray | None = None) -> None:
        """The corpus's frequencies show whether it has spaces between words where that is not the custom."""
        self._config, self._tokenizer = config, tokenizer
        single_tokens = Words(np.ones(tokenizer.size, bool), are_whole=False)
        self._words = words_of(tokenizer, log_frequencies) if config.whole_word else single_tokens
        self.units = "whole words" if self._words.are_whole else "tokens"

    def __call__(self, batch: Batch, key: jax.Array) -> Batch:
        row_keys = jax.random.split(key, len(batch.tokens.ids))
        ids, positions, targets, weights = on_own_rows(jax.vmap(self._row_with_targets))(
            batch.tokens.ids, batch.tokens.segment_ids, row_keys
        )
        return batch.with_ids(ids)._replace(
            target_positions={**batch.target_positions, "mlm": positions},
            targets={**batch.targets, "mlm": targets},
            weights={**batch.weights, "mlm": weights},
        )

    def _row_with_targets(self, ids: Array, segment_ids: Array, key: jax.Array) -> tuple[Array, ...]:
        masked_ids, chosen = mask_row(self._config, self._tokenizer, self._words.starts, ids, segment_ids, key)
        positions = jnp.argsort(~chosen, stable=True)[: max_targets(self._config.mask_rate, len(ids))]
        return masked_ids, positions, ids[positions], chosen[positions].astype(jnp.float32)


def _choose_words(
    config: MlmConfig, starts_word: np.ndarray, ids: Array, ordinary: jax.Array, segment_ids: Array, key: jax.Array
) -> jax.Array:
    """Choose whole words, or n-grams of words or tokens, up to as many tokens as the plain rule chooses."""
    may_continue = ordinary & jnp.roll(ordinary, 1).at[0].set(False)
    continues_word, chosen = ~jnp.asarray(starts_word)[ids] & may_continue, None
    if config.max_ngram > 1:
        key, size_key, order_key = jax.random.split(key, 3)
        continues_ngram = continues_word | (may_continue & ~_starts_ngram(config.max_ngram, continues_word, size_key))
        chosen = _fill_budgets(config.mask_rate, None, ordinary, continues_ngram, segment_ids, order_key)
    # Single words make up what is left of a budget when no n-gram fits, as in a short example.
    return _fill_budgets(config.mask_rate, chosen, ordinary, continues_word, segment_ids, key)


def _starts_ngram(max_ngram: int, continues_word: jax.Array, key: jax.Array) -> jax.Array:
    """Cut the row into n-grams, with odds of 1/n, and return True for the tokens of each one's first word."""
    length = len(continues_word)
    sizes = 1 + jax.random.categorical(key, -np.log(np.arange(1, max_ngram + 1)), shape=(length,))
    return jnp.zeros(length, bool).at[jnp.cumsum(sizes)].set(True, mode="drop")[jnp.cumsum(~continues_word) - 1]


def _fill_budgets(
    rate: float, chosen: Array | None, ordinary: jax.Array, continues: jax.Array, segment_ids: Array, key: jax.Array
) -> jax.Array:
    """Visit each example's units (words or n-grams) in random order, and add to `chosen` every one that still fits."""
    length = len(ordinary)
    unit_of_token = jnp.cumsum(~continues) - 1
    sizes = jax.ops.segment_sum(ordinary.astype(jnp.int32), unit_of_token, length)
    examples = jnp.zeros(length, jnp.int32).at[unit_of_token].set(segment_ids)

    order = jnp.lexsort((jax.random.bits(key, (length,)), examples))
    sizes, examples = sizes[order], examples[order]

    def per_example(values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values, examples, length)

    budgets = jnp.asarray(target_counts(rate, length))[per_example(sizes)]

    def candidates(taken: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the size of each unit that would fit, 0 for the others, and the room left in each unit's example."""
        room = (budgets - per_example(sizes * taken))[examples]
        return jnp.where(~taken & (sizes <= room), sizes, 0), room

    def take_until_one_overflows(taken: jax.Array) -> jax.Array:
        fitting, room = candidates(taken)
        totals = per_example(fitting)
        running = jnp.cumsum(fitting) - (jnp.cumsum(totals) - totals)[examples]
        return taken | ((fitting > 0) & (running <= room))

    nothing = jnp.zeros(length, bool)
    taken = nothing if chosen is None else nothing.at[unit_of_token].set(chosen)[order]
    taken = jax.lax.while_loop(lambda taken: candidates(taken)[0].any(), take_until_one_overflows, taken)
    return nothing.at[order].set(taken)[unit_of_token]
