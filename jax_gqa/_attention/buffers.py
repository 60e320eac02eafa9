"""The arrays that pass between the layers of an attention call, by name.

Every array leads with the axes that may be sharded: any batch axes, then the KV head.
xla_ffi/attention_call.h is the other side of this contract.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Arrays = Mapping[str, jax.Array]

# The axes that follow [..., K].
AXES: dict[str, tuple[str, ...]] = {
    "query": ("G", "T", "D"),
    "key": ("S", "D"),
    "value": ("S", "Dv"),
    "bounds": ("bound",),  # see bounds.py
    "stream": ("G", "word"),  # see dropout.py; absent without dropout
    "output": ("G", "T", "Dv"),
    # The log-sum-exp in two parts, because their sum loses log_sum when scores are huge.
    "row_max": ("G", "T"),
    "log_sum": ("G", "T"),
    "output_grad": ("G", "T", "Dv"),
    "lse_grad": ("G", "T"),  # absent unless the caller took the log-sum-exp
    "query_grad": ("G", "T", "D"),
    "key_grad": ("S", "D"),
    "value_grad": ("S", "Dv"),
}

FORWARD_RESULTS = ("output", "row_max", "log_sum")
DIFFERENTIABLE = ("query", "key", "value")
BACKWARD_RESULTS = tuple(f"{name}_grad" for name in DIFFERENTIABLE)


def statistic_dtype(dtype: DTypeLike) -> np.dtype:
    """The type of sums and row statistics for inputs of `dtype`."""
    return np.dtype(jnp.float64 if np.dtype(dtype) == jnp.float64 else jnp.float32)


def group_heads(tokens: jax.Array, kv_heads: int) -> jax.Array:
    """[..., T, N, D] -> [..., K, G, T, D]"""
    *batch, length, heads, channels = tokens.shape
    grouped = tokens.reshape(*batch, length, kv_heads, heads // kv_heads, channels)
    return jnp.moveaxis(grouped, -4, -2)


def ungroup_heads(grouped: jax.Array) -> jax.Array:
    """[..., K, G, T, D] -> [..., T, N, D]"""
    *batch, kv_heads, group, length, channels = grouped.shape
    return jnp.moveaxis(grouped, -2, -4).reshape(*batch, length, kv_heads * group, channels)
