"""The score transform and the visibility test, in plain JAX, for one block of queries."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gqa._attention.buffers import Arrays
from jax_gqa._attention.description import Description


def _per_score(table: jax.Array) -> jax.Array:
    """[..., K] -> [..., K, 1, 1, 1]"""
    return table[..., None, None, None]


def _indices(block: Arrays, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The query and the key of each score, [1, ..., rows, keys]."""
    shape = (*[1] * (scores.ndim - 2), *scores.shape[-2:])
    query = block["first_row"] + lax.broadcasted_iota(np.int32, shape, scores.ndim - 2)
    return query, lax.broadcasted_iota(np.int32, shape, scores.ndim - 1)


def _visible(block: Arrays, query: jax.Array, key: jax.Array) -> jax.Array:
    queries, keys, low, high = (_per_score(block["bounds"][..., field]) for field in range(4))
    visible = (query < queries) & (key < keys) & (low <= key - query) & (key - query <= high)
    if "query_segments" in block:
        visible &= block["query_segments"] == block["key_segments"][..., None, None, :]
    return visible & block["mask"] if "mask" in block else visible


def scores_of(products: jax.Array, block: Arrays, description: Description) -> jax.Array:
    """q.k [..., K, G, rows, keys] -> scores, -inf where hidden.

    `block` holds the call's arrays, those with a query axis cut to these rows. A `probe` among
    them is a zero array whose gradient is the score_grad pass's result.
    """
    query, key = _indices(block, products)
    scores = block.get("row_scale", description.scale) * products
    if description.softcap is not None:
        scores = description.softcap * jnp.tanh(scores / description.softcap)
    if "bias" in block:
        scores = scores + block["bias"].astype(scores.dtype)
    if "slopes" in block:
        distance = abs(query - key + _per_score(block["query_offset"])).astype(scores.dtype)
        scores = scores - block["slopes"][..., None, None] * distance
    if "probe" in block:
        scores = scores + (-block["probe"] * distance if description.of_slopes else block["probe"])
    return jnp.where(_visible(block, query, key), scores, -np.inf)
