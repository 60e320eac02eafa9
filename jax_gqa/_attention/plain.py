"""Attention in plain JAX: any platform, any order of derivative.

It takes the queries a block at a time and recomputes each block when differentiated, so memory is
linear in the length.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gqa._attention import buffers, dropout, philox, plain_scores
from jax_gqa._attention.buffers import Arrays
from jax_gqa._attention.description import Description

_BLOCK_ROWS = 4 * philox.TILE
_TABLES = ("bounds", "slopes", "query_offset", "key_segments")


def _with_row_scale(arrays: Arrays) -> Arrays:
    """Gives each row its own copy of a traced scale, as the kernels give it its own gradient."""
    if "scale" not in arrays:
        return arrays
    rows = jnp.zeros_like(arrays["query"][..., 0], arrays["scale"].dtype)
    return {**arrays, "row_scale": arrays["scale"][..., None, None] + rows}


def _per_query(arrays: Arrays) -> Arrays:
    """The arrays that have a query axis, each as [..., K, G, T, C] or broadcastable to that."""
    real = buffers.real_rows(arrays, "query")[..., None, :, None]
    found = {"query": jnp.where(real, arrays["query"], 0)}
    for name, array in arrays.items():
        if name in ("bias", "mask", "probe"):
            found[name] = array
        elif name in ("row_max", "log_sum", "row_scale"):
            found[name] = array[..., None]
        elif name == "query_segments":
            found[name] = array[..., None, :, None]
    return found


def _weighted_sums(arrays: Arrays, description: Description) -> tuple[jax.Array, ...]:
    """With w = exp(score - reference): (dropout(w) @ value, the row sums of w, row_max).

    The reference is the saved log-sum-exp if `arrays` holds one, else the row's maximum.
    """
    dtype = arrays["query"].dtype
    wide = buffers.statistic_dtype(dtype)
    queries, keys = arrays["query"].shape[-2], arrays["key"].shape[-2]
    # Padding is zeroed by a select, so that NaN there goes nowhere. Keys and values are widened
    # outside the loop so that the blocks' gradients add up in the wide type.
    real_keys = buffers.real_rows(arrays, "key")[..., None]
    key, value = (jnp.where(real_keys, arrays[name], 0).astype(wide) for name in ("key", "value"))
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
    def one_block(cut: Arrays) -> tuple[jax.Array, ...]:
        block = {**whole, **cut}
        products = product("...gtd,...sd->...gts", block["query"], key)
        scores = plain_scores.scores_of(products, block, description)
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

    per_query = _per_query(arrays)
    whole = {name: arrays[name] for name in _TABLES if name in arrays}
    whole |= {name: array for name, array in per_query.items() if array.shape[-2] != queries}
    if "bias" in whole:
        whole["bias"] = whole["bias"].astype(wide)
    per_block = {name: split(array) for name, array in per_query.items() if name not in whole}
    per_block["first_row"] = jnp.arange(blocks, dtype=np.int32) * rows
    weighted, total, row_max = map(join, lax.map(one_block, per_block))
    return weighted, total[..., 0], row_max[..., 0]


def normalised(arrays: Arrays, weighted: jax.Array, total: jax.Array, row_max: jax.Array) -> Arrays:
    """The forward kernel's results, from each row's sums of w @ value and of w."""
    sees_nothing = total == 0
    if "sinks" in arrays:
        sinks = jnp.where(sees_nothing, 0, arrays["sinks"][..., None])
        raised = lax.stop_gradient(jnp.maximum(row_max, sinks))
        shrink = jnp.exp(row_max - raised)
        weighted, total = weighted * shrink[..., None], total * shrink + jnp.exp(sinks - raised)
        row_max = jnp.where(sees_nothing, row_max, raised)
    total = jnp.where(sees_nothing, 1, total)
    output = jnp.where(sees_nothing[..., None], 0, weighted / total[..., None])
    return {
        "output": output.astype(arrays["query"].dtype),
        "row_max": row_max,
        "log_sum": jnp.log(total),
    }


def forward(arrays: Arrays, description: Description) -> Arrays:
    """The forward kernel's results. All of the log-sum-exp's derivative is in log_sum."""
    return normalised(arrays, *_weighted_sums(_with_row_scale(arrays), description))


def _pull_back(
    arrays: Arrays, description: Description, inputs: Arrays, delta: jax.Array
) -> Arrays:
    """The gradients of `inputs`, from the saved statistics as the kernels take them."""

    def sums(inputs: Arrays) -> tuple[jax.Array, ...]:
        return _weighted_sums({**arrays, **inputs}, description)[:2]

    sees_nothing = arrays["row_max"] == -np.inf
    output_grad = jnp.where(sees_nothing[..., None], 0, arrays["output_grad"]).astype(delta.dtype)
    # Normalising divides by the sum of the weights, and -delta is that sum's gradient.
    return jax.vjp(sums, inputs)[1]((output_grad, -delta))[0]


def backward(arrays: Arrays, description: Description) -> Arrays:
    arrays = _with_row_scale(arrays)
    wanted = (name for name in (*buffers.DIFFERENTIABLE, "row_scale") if name in arrays)
    inputs = {name: arrays[name] for name in wanted}
    delta = buffers.delta_of(arrays)
    grads = _pull_back(arrays, description, inputs, delta)
    results = {f"{name.removeprefix('row_')}_grad": grad for name, grad in grads.items()}
    return {**results, "delta": delta} if description.returns_delta else results


def score_grad(arrays: Arrays, description: Description) -> Arrays:
    query, axes = arrays["query"], description.summed_axes
    # Made from an input, so that it is sharded and varies as they do.
    column = jnp.zeros_like(arrays["delta"])[..., None].sum(axis=axes, keepdims=True)
    probe = {
        "probe": jnp.broadcast_to(column, buffers.score_grad_shape(query, arrays["key"], axes))
    }
    grads = _pull_back(_with_row_scale(arrays), description, probe, arrays["delta"])
    dtype = buffers.score_grad_dtype(query, arrays.get("bias"), axes)
    return {"score_grad": grads["probe"].astype(dtype)}
