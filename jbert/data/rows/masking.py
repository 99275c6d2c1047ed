"""Choose and hide the tokens that the model must predict. This runs inside the jitted step."""

import jax
import jax.numpy as jnp
import numpy as np

from jbert.config import MlmConfig
from jbert.data.rows.pairs import MIN_EXAMPLE_LENGTH
from jbert.sharding import on_own_rows
from jbert.tokenizer import Tokenizer
from jbert.types import Array, Batch


def target_counts(rate: float, seq_len: int) -> np.ndarray:
    """How many targets an example gets, indexed by its number of ordinary tokens."""
    tokens = np.arange(seq_len + 1)
    return np.clip(np.floor(tokens * rate + 0.5 + 1e-9), np.minimum(tokens, 1), None).astype(np.int32)


def max_targets(rate: float, seq_len: int) -> int:
    """The most targets that a packed row can have: that of a row full of the most densely masked example."""
    lengths = np.maximum(np.arange(seq_len + 1) + 2, MIN_EXAMPLE_LENGTH)
    return int((target_counts(rate, seq_len) * seq_len // lengths).max())


class Masker:
    """Adds the MLM targets to a batch, and hides their tokens."""

    def __init__(self, config: MlmConfig, tokenizer: Tokenizer) -> None:
        self._rate, self._max_ngram = config.mask_rate, config.max_ngram
        self._changed_share = 1 - config.kept_share
        self._hidden_share = self._changed_share - config.random_share
        self._mask_id = tokenizer.mask_id
        self._is_ordinary = tokenizer.is_ordinary
        self._ordinary_ids = np.flatnonzero(self._is_ordinary).astype(np.int32)
        self._starts_unit = tokenizer.starts_word if config.whole_word else np.ones(tokenizer.size, bool)

    def __call__(self, batch: Batch, key: jax.Array) -> Batch:
        row_keys = jax.random.split(key, len(batch.tokens.ids))
        ids, positions, targets, weights = on_own_rows(jax.vmap(self._mask_row))(
            batch.tokens.ids, batch.tokens.segment_ids, row_keys
        )
        return batch.with_ids(ids)._replace(
            target_positions={**batch.target_positions, "mlm": positions},
            targets={**batch.targets, "mlm": targets},
            weights={**batch.weights, "mlm": weights},
        )

    def _mask_row(self, ids: Array, segment_ids: Array, key: jax.Array) -> tuple[Array, ...]:
        order_key, action_key, replacement_key = jax.random.split(key, 3)
        chosen = self._choose(ids, segment_ids, order_key)

        action = jax.random.uniform(action_key, ids.shape)
        random_ids = jax.random.choice(replacement_key, self._ordinary_ids, ids.shape)
        shown = jnp.where(action < self._changed_share, random_ids, ids)
        shown = jnp.where(action < self._hidden_share, self._mask_id, shown)

        positions = jnp.argsort(~chosen, stable=True)[: max_targets(self._rate, len(ids))]
        return jnp.where(chosen, shown, ids), positions, ids[positions], chosen[positions].astype(jnp.float32)

    def _choose(self, ids: Array, segment_ids: Array, key: jax.Array) -> jax.Array:
        ordinary = jnp.asarray(self._is_ordinary)[ids] & (segment_ids > 0)
        may_continue = ordinary & jnp.roll(ordinary, 1).at[0].set(False)
        continues = ~jnp.asarray(self._starts_unit)[ids] & may_continue
        chosen = jnp.zeros(len(ids), bool)
        if self._max_ngram > 1:
            key, size_key, order_key = jax.random.split(key, 3)
            continues_run = continues | (may_continue & ~self._starts_run(continues, size_key))
            chosen = self._fill(chosen, ordinary, continues_run, segment_ids, order_key)
        # Single words make up what is left of a budget when no run fits, as in a short example.
        return self._fill(chosen, ordinary, continues, segment_ids, key)

    def _starts_run(self, continues: jax.Array, key: jax.Array) -> jax.Array:
        """Cut the row into runs of n words, with odds of 1/n. True for the tokens of each run's first word."""
        length = len(continues)
        sizes = 1 + jax.random.categorical(key, -np.log(np.arange(1, self._max_ngram + 1)), shape=(length,))
        return jnp.zeros(length, bool).at[jnp.cumsum(sizes)].set(True, mode="drop")[jnp.cumsum(~continues) - 1]

    def _fill(
        self, chosen: jax.Array, ordinary: jax.Array, continues: jax.Array, segment_ids: Array, key: jax.Array
    ) -> jax.Array:
        """Visit each example's units (tokens, words or runs) in random order, and take every one that still fits."""
        length = len(chosen)
        unit_of_token = jnp.cumsum(~continues) - 1
        sizes = jax.ops.segment_sum(ordinary.astype(jnp.int32), unit_of_token, length)
        examples = jnp.zeros(length, jnp.int32).at[unit_of_token].set(segment_ids)

        order = jnp.lexsort((jax.random.bits(key, (length,)), examples))
        sizes, examples = sizes[order], examples[order]

        def per_example(values: jax.Array) -> jax.Array:
            return jax.ops.segment_sum(values, examples, length)

        budgets = jnp.asarray(target_counts(self._rate, length))[per_example(sizes)]

        def candidates(taken: jax.Array) -> tuple[jax.Array, jax.Array]:
            """The sizes of the units that would fit, 0 for the others, and the room that each one's example has."""
            room = (budgets - per_example(sizes * taken))[examples]
            return jnp.where(~taken & (sizes <= room), sizes, 0), room

        def take_until_one_overflows(taken: jax.Array) -> jax.Array:
            fitting, room = candidates(taken)
            totals = per_example(fitting)
            running = jnp.cumsum(fitting) - (jnp.cumsum(totals) - totals)[examples]
            return taken | ((fitting > 0) & (running <= room))

        nothing = jnp.zeros(length, bool)
        taken = nothing.at[unit_of_token].set(chosen)[order] if self._max_ngram > 1 else nothing
        taken = jax.lax.while_loop(lambda taken: candidates(taken)[0].any(), take_until_one_overflows, taken)
        return nothing.at[order].set(taken)[unit_of_token]
