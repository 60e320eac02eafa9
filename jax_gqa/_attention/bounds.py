"""Reduces lengths, causality, windows and the query offset to four integers for each sequence.

Query i sees key j if i < queries, j < keys and low <= j - i <= high. They are operands, so one
kernel serves every combination.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_gqa._attention import arguments
from jax_gqa._attention.arguments import AnyArray, Sizes


def _shift_and_clip(values: AnyArray, shift: int, low: int, high: int) -> AnyArray:
    """clip(values + shift, low, high) as int32, exact for any integer type and any shift."""
    limits = jnp.iinfo(values.dtype)
    if low - shift > limits.max:
        return np.asarray(low, np.int32)
    if high - shift < limits.min:
        return np.asarray(high, np.int32)
    xp = arguments.array_module(values)
    edges = np.array([max(low - shift, limits.min), min(high - shift, limits.max)], values.dtype)
    # Both terms may wrap around in 32 bits. Their sum is in range, so the wraps cancel.
    wrapped_shift = np.array(shift % 2**32, np.uint32).astype(np.int32)
    return xp.add(xp.clip(values, *edges).astype(np.int32), wrapped_shift)


def make_bounds(
    sizes: Sizes,
    *,
    is_causal: Any,
    query_offset: Any,
    local_window_size: Any,
    query_seq_lengths: Any,
    key_value_seq_lengths: Any,
) -> AnyArray:
    """int32 [..., K, 4]: (queries, keys, low, high)."""
    left, right = arguments.window_sides(local_window_size)
    if arguments.flag("is_causal", is_causal):
        right = 0 if right is None else min(right, 0)
    offset = arguments.per_sequence_integers("query_offset", query_offset, sizes.batch)

    def length(name: str, given: Any, full: int) -> AnyArray:
        lengths = arguments.per_sequence_integers(
            name, full if given is None else given, sizes.batch
        )
        return _shift_and_clip(lengths, 0, 0, full)

    def diagonal(shift: int) -> AnyArray:
        return _shift_and_clip(offset, shift, -sizes.queries, sizes.keys)

    fields = (
        length("query_seq_lengths", query_seq_lengths, sizes.queries),
        length("key_value_seq_lengths", key_value_seq_lengths, sizes.keys),
        np.asarray(-sizes.queries, np.int32) if left is None else diagonal(-left),
        np.asarray(sizes.keys, np.int32) if right is None else diagonal(right),
    )
    xp = arguments.array_module(*fields, shape=sizes.batch)
    stacked = xp.stack(xp.broadcast_arrays(*fields), axis=-1)
    return xp.broadcast_to(stacked[..., None, :], (*sizes.batch, sizes.kv_heads, len(fields)))
