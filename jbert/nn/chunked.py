"""Reformer's attention, in which a token sees its own chunk and the one before: of the text, or of a sorted copy.

Queries, keys and values are [B, heads, L, head size]. LSH attention sorts the tokens by a hash of their direction, so
that similar ones share a chunk, and has one vector as both query and key.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jbert.config.values import Precision
from jbert.nn.cache import Cache
from jbert.nn.dropout import dropout
from jbert.nn.layers import product
from jbert.nn.masks import masked_scores
from jbert.types import Array, DropoutKey

# A token is its own best match, so it may see itself only if it sees no other. The values are those of Transformers.
_SELF_SCORE, _FORBIDDEN_SCORE = -1e5, -1e9
_LAST = 2**30  # sorts after every segment and bucket


def attend_locally(
    precision: Precision,
    inputs: Sequence[jax.Array],
    segment_ids: Array,
    chunk: int,
    rate: float,
    key: DropoutKey | None,
) -> jax.Array:
    query, keys, values = (_in_chunks(part, chunk) for part in inputs)
    segments = _in_chunks(jnp.asarray(segment_ids)[:, None], chunk)
    places = _in_chunks(jnp.arange(segment_ids.shape[1])[None, None], chunk)
    allowed = _is_earlier_in_segment(places, segments, _with_previous(places), _with_previous(segments))
    scores = masked_scores(precision, "bhcqd,bhckd->bhcqk", query, _with_previous(keys), allowed)
    weights = dropout(jax.nn.softmax(scores), rate, key)
    return product(precision, "bhcqk,bhckd->bhcqd", weights, _with_previous(values)).reshape(inputs[0].shape)


def hash_vectors(vectors: jax.Array, rotations: Array, factors: Sequence[int]) -> jax.Array:
    """Return the buckets, [B, heads, hashes, L]. Each factor gives a digit: the axis nearest to a rotated vector."""
    rotated = product("float32", "bhld,hdnr->bhnlr", jax.lax.stop_gradient(vectors), rotations)
    buckets = jnp.zeros(rotated.shape[:-1], jnp.int32)
    for number, factor in enumerate(factors):
        first = sum(factors[:number]) // 2
        axes = rotated[..., first : first + factor // 2]
        buckets += math.prod(factors[:number]) * jnp.concatenate([axes, -axes], axis=-1).argmax(axis=-1)
    return buckets


def attend_by_hash(
    precision: Precision,
    inputs: Sequence[jax.Array],
    buckets: jax.Array,
    segment_ids: Array,
    chunk: int,
    rate: float,
    key: DropoutKey | None,
) -> jax.Array:
    """Compute LSH attention. The hashes' sorted copies lie end to end, and the first chunk looks back at the last."""
    rows, heads, _, length = buckets.shape
    segments = jnp.broadcast_to(jnp.asarray(segment_ids)[:, None], (rows, heads, length))
    if length <= chunk:
        order = jnp.broadcast_to(jnp.arange(length), (rows, heads, 1, length))
    else:
        is_real = segments[:, :, None] > 0
        outer = jnp.broadcast_to(jnp.where(is_real, segments[:, :, None], _LAST), buckets.shape)
        order = jnp.lexsort((buckets * is_real, outer))
    undo = jnp.argsort(order)

    def sorted_chunks(values: jax.Array) -> jax.Array:
        copies = jnp.broadcast_to(values[:, :, None], (*order.shape, *values.shape[3:]))
        return _in_chunks(_permute(copies, order, undo).reshape(rows, heads, -1, *values.shape[3:]), chunk)

    vectors, values = map(sorted_chunks, inputs)
    places, segments = _in_chunks(order.reshape(rows, heads, -1), chunk), sorted_chunks(segments)
    key_places = _with_previous(places)
    allowed = _is_earlier_in_segment(places, segments, key_places, _with_previous(segments))
    is_self = places[..., None] == key_places[..., None, :]
    contexts, totals = _attend(
        precision, vectors, _with_previous(vectors), _with_previous(values), allowed, is_self, rate, key
    )
    return _merge_hashes(*(_permute(part.reshape(*order.shape, -1), undo, order) for part in (contexts, totals)))


def attend_by_hash_to_cache(
    precision: Precision, query: jax.Array, cache: Cache, buckets: jax.Array, position: Array, chunk: int, multiple: int
) -> jax.Array:
    """Return what `attend_by_hash` would for the last token of each row's text, if that were padded to a `multiple`."""
    rows, heads, hashes, slots = buckets.shape
    position = jnp.asarray(position)[:, None, None, None]
    order = jnp.argsort(jnp.where(jnp.arange(slots) <= position, buckets, _LAST), stable=True)
    first = (order == position).argmax(axis=-1, keepdims=True) // chunk * chunk
    padded = (position // multiple + 1) * multiple
    current, previous = first + jnp.arange(chunk), (first - chunk) % padded + jnp.arange(chunk)
    previous_order = jnp.where(first > 0, order, jnp.roll(order, 1, axis=2))
    places = jnp.concatenate(
        [jnp.take_along_axis(previous_order, previous, axis=-1), jnp.take_along_axis(order, current, axis=-1)], axis=-1
    )
    keys, values = (jnp.take_along_axis(part[:, :, None], places[..., None], axis=3) for part in cache[:2])
    query = jnp.broadcast_to(query[:, :, None], (rows, heads, hashes, *query.shape[2:]))
    allowed, is_self = (places <= position)[..., None, :], (places == position)[..., None, :]
    return _merge_hashes(*_attend(precision, query, keys, values, allowed, is_self, 0, None))


def _attend(
    precision: Precision,
    query: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    allowed: jax.Array,
    is_self: jax.Array,
    rate: float,
    key: DropoutKey | None,
) -> tuple[jax.Array, jax.Array]:
    """Return each chunk's contexts, and the logarithms of their softmax's denominators."""
    keys = keys.astype(jnp.float32)
    keys *= jax.lax.rsqrt(jnp.mean(keys**2, axis=-1, keepdims=True) + 1e-6) * keys.shape[-1] ** -0.5
    scores = jnp.where(allowed, product(precision, "bhcqd,bhckd->bhcqk", query, keys), _FORBIDDEN_SCORE)
    scores = jnp.where(is_self, _SELF_SCORE, scores)
    totals = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    return product(precision, "bhcqk,bhckd->bhcqd", dropout(jnp.exp(scores - totals), rate, key), values), totals


def _merge_hashes(contexts: jax.Array, totals: jax.Array) -> jax.Array:
    """Merge the hashes' contexts, along axis 2, as if one softmax spanned all their keys."""
    return (contexts * jnp.exp(totals - jax.nn.logsumexp(totals, axis=2, keepdims=True))).sum(axis=2)


def _is_earlier_in_segment(
    places: jax.Array, segments: jax.Array, key_places: jax.Array, key_segments: jax.Array
) -> jax.Array:
    return (places[..., None] >= key_places[..., None, :]) & (segments[..., None] == key_segments[..., None, :])


def _in_chunks(values: jax.Array, chunk: int) -> jax.Array:
    """Reshape [B, heads, L, …] to [B, heads, chunks, chunk, …]. A shorter row is one chunk."""
    return values.reshape(*values.shape[:2], -1, min(chunk, values.shape[2]), *values.shape[3:])


def _with_previous(chunks: jax.Array) -> jax.Array:
    return chunks if chunks.shape[2] == 1 else jnp.concatenate([jnp.roll(chunks, 1, axis=2), chunks], axis=3)


@jax.custom_vjp
def _permute(values: jax.Array, order: jax.Array, undo: jax.Array) -> jax.Array:
    """Permute along axis 3. The gradient is the inverse permutation, where that of a gather would be a slow scatter."""
    return jnp.take_along_axis(values, order.reshape(*order.shape, *[1] * (values.ndim - 4)), axis=3, mode="clip")


_permute.defvjp(
    lambda values, order, undo: (_permute(values, order, undo), (order, undo)),
    lambda orders, gradient: (_permute(gradient, *orders[::-1]), None, None),
)
