"""Attention in plain JAX: any platform, any order of derivative.

It takes the queries a block at a time and recomputes each block when differentiated, so memory is
linear in the length.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gqa._attention import buffers, dropout, philox
from jax_gqa._attention.buffers import Arrays
from jax_gqa._attention.description import Description

_BLOCK_ROWS = 4 * philox.TILE


def _zero_padding(rows: jax.Array, length: jax.Array) -> jax.Array:
    """Zeroes rows [..., R, D] from `length` on. A select, so that NaN there goes nowhere."""
    index = lax.broadcasted_iota(
        np.int32, (*[1] * (rows.ndim - 2), rows.shape[-2], 1), rows.ndim - 2
    )
    return jnp.where(index < lax.expand_dims(length, range(length.ndim, rows.ndim)), rows, 0)


def _visible(bounds: jax.Array, first_row: jax.Array, rows: int, keys: int) -> jax.Array:
    """bool [..., K, 1, rows, keys]"""
    query_length, key_length, low, high = (
        bounds[..., field, None, None, None] for field in range(4)
    )
    shape = (*[1] * (low.ndim - 2), rows, keys)
    query = first_row + lax.broadcasted_iota(np.int32, shape, low.ndim - 2)
    key = lax.broadcasted_iota(np.int32, shape, low.ndim - 1)
    return (
        (query < query_length) & (key < key_length) & (low <= key - query) & (key - query <= high)
    )


def _weighted_sums(arrays: Arrays, description: Description) -> tuple[jax.Array, ...]:
    """With w = exp(score - reference): (dropout(w) @ value, the row sums of w, row_max).

    The reference is the saved log-sum-exp if `arrays` holds one, else the row's maximum.
    """
    bounds, dtype = arrays["bounds"], arrays["query"].dtype
    wide = buffers.statistic_dtype(dtype)
    queries, keys = arrays["query"].shape[-2], arrays["key"].shape[-2]
    # Widened outside the loop so that the blocks' gradients add up in the wide type.
    key = _zero_padding(arrays["key"], bounds[..., 1]).astype(wide)
    value = _zero_padding(arrays["value"], bounds[..., 1]).astype(wide)
    rows = min(queries, _BLOCK_ROWS)
    blocks = -(-queries // rows)

    def product(spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
        left, right = left.astype(dtype), right.astype(dtype)
        return jnp.einsum(
            spec, left, right, precision=description.precision, preferred_element_type=wide
        )

    def split(array: jax.Array) -> jax.Array:
        """[..., T, C] -> [blocks, ..., rows, C]"""
        padded = jnp.pad(
            array, [*[(0, 0)] * (array.ndim - 2), (0, blocks * rows - queries), (0, 0)]
        )
        return jnp.moveaxis(padded.reshape(*array.shape[:-2], blocks, rows, array.shape[-1]), -3, 0)

    def join(array: jax.Array) -> jax.Array:
        merged = jnp.moveaxis(array, 0, -3)
        return merged.reshape(*merged.shape[:-3], blocks * rows, array.shape[-1])[..., :queries, :]

    @jax.checkpoint
    def one_block(block: Arrays) -> tuple[jax.Array, ...]:
        scores = description.scale * product("...gtd,...sd->...gts", block["query"], key)
        scores = jnp.where(_visible(bounds, block["first_row"], rows, keys), scores, -np.inf)
        if "row_max" in block:
            row_max, log_sum = block["row_max"], block["log_sum"]
        else:
            row_max = lax.stop_gradient(scores.max(axis=-1, keepdims=True))
            log_sum = jnp.zeros_like(row_max)
        weights = jnp.exp(scores - jnp.where(row_max == -np.inf, 0, row_max) - log_sum)
        total = weights.sum(axis=-1, keepdims=True)
        rescale = 1.0
        if "stream" in arrays:
            threshold, rescale = dropout.keep_rule(description.dropout_rate)
            drawn = philox.random_bytes(arrays["stream"], block["first_row"], rows, keys)
            weights = jnp.where(drawn <= np.uint8(threshold), weights, 0)
        return rescale * product("...gts,...sd->...gtd", weights, value), total, row_max

    per_block = {
        "first_row": jnp.arange(blocks, dtype=np.int32) * rows,
        "query": split(_zero_padding(arrays["query"], bounds[..., 0])),
        **{
            name: split(arrays[name][..., None])
            for name in ("row_max", "log_sum")
            if name in arrays
        },
    }
    weighted, total, row_max = map(join, lax.map(one_block, per_block))
    return weighted, total[..., 0], row_max[..., 0]


def forward(arrays: Arrays, description: Description) -> Arrays:
    """The forward kernel's results. All of the log-sum-exp's derivative is in log_sum."""
    weighted, total, row_max = _weighted_sums(arrays, description)
    sees_nothing = total == 0
    total = jnp.where(sees_nothing, 1, total)
    output = jnp.where(sees_nothing[..., None], 0, weighted / total[..., None])
    return {
        "output": output.astype(arrays["query"].dtype),
        "row_max": row_max,
        "log_sum": jnp.log(total),
    }


def backward(arrays: Arrays, description: Description) -> Arrays:
    """The backward kernel's results, from the saved output and statistics as it takes them."""
    wide = arrays["row_max"].dtype
    sees_nothing = arrays["row_max"] == -np.inf
    output_grad = jnp.where(sees_nothing[..., None], 0, arrays["output_grad"]).astype(wide)
    # Normalising divides by the sum of the weights, which is 1 here; this is that sum's gradient.
    total_grad = -(output_grad * arrays["output"].astype(wide)).sum(axis=-1)
    if "lse_grad" in arrays:
        total_grad += jnp.where(sees_nothing, 0, arrays["lse_grad"])

    def sums(inputs: Arrays) -> tuple[jax.Array, ...]:
        return _weighted_sums({**arrays, **inputs}, description)[:2]

    _, pullback = jax.vjp(sums, {name: arrays[name] for name in buffers.DIFFERENTIABLE})
    (grads,) = pullback((output_grad, total_grad))
    return {f"{name}_grad": grad for name, grad in grads.items()}
