"""Reduces lengths, causality, windows and the query offset to four integers for each sequence.

Query i sees key j if i < queries, j < keys and low <= j - i <= high. They are operands, so one
kernel serves every combination.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gqa._attention import arguments
from jax_gqa._attention.arguments import AnyArray, Sizes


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
        right = jnp.minimum(right, 0) if isinstance(right, jax.Array) else min(right or 0, 0)
    offset = arguments.per_sequence_integers("query_offset", query_offset, sizes.batch)

    def length(name: str, given: Any, full: int) -> AnyArray:
        lengths = arguments.per_sequence_integers(
            name, full if given is None else given, sizes.batch
        )
        return arguments.shift_and_clip(lengths, 0, 0, full)

    def diagonal(sign: int, side: int | jax.Array) -> AnyArray:
        if isinstance(side, int):
            return arguments.shift_and_clip(offset, sign * side, -sizes.queries, sizes.keys)
        return arguments.add_and_clip(offset, sign, side, -sizes.queries, sizes.keys)

    fields = (
        length("query_seq_lengths", query_seq_lengths, sizes.queries),
        length("key_value_seq_lengths", key_value_seq_lengths, sizes.keys),
        np.asarray(-sizes.queries, np.int32) if left is None else diagonal(-1, left),
        np.asarray(sizes.keys, np.int32) if right is None else diagonal(1, right),
    )
    xp = arguments.array_module(*fields, shape=sizes.batch)
    stacked = arguments.stack_fields(*fields)
    return xp.broadcast_to(stacked[..., None, :], (*sizes.batch, sizes.kv_heads, len(fields)))
