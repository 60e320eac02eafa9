"""`batch_axis_name` and `head_axis_name`: which part of the whole a mapped call holds."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_gqa._attention.arguments import AnyArray

AxisName = Hashable | tuple[Hashable, ...]
Names = tuple[Hashable, ...]


def is_bound(name: Any) -> bool:
    try:
        return not isinstance(name, int) and lax.axis_size(name) >= 0  # an int is a position
    except (NameError, TypeError):
        return False


def _bound_names(argument: str, value: Any) -> Names:
    names = () if value is None else tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(map(is_bound, names)):
        raise ValueError(
            f"{argument} must name axes of an enclosing shard_map, pmap or vmap; got {value!r}. "
            "Under jit alone, leave it out: sharded arrays already have global indices"
        )
    return names


def checked_names(batch_axis_name: Any, head_axis_name: Any) -> tuple[Names, Names]:
    """Each as a tuple, major axis first."""
    batch = _bound_names("batch_axis_name", batch_axis_name)
    head = _bound_names("head_axis_name", head_axis_name)
    if len({*batch, *head}) != len(batch) + len(head):
        raise ValueError(
            "batch_axis_name and head_axis_name may name each axis only once; "
            f"got {batch_axis_name!r} and {head_axis_name!r}"
        )
    return batch, head


def position(names: Names) -> tuple[AnyArray, int]:
    """(this shard's index as uint32, the number of shards)"""
    index: AnyArray = np.zeros((), np.uint32)
    count = 1
    for name in names:
        size = lax.axis_size(name)
        index = lax.axis_index(name).astype(np.uint32) + index * np.uint32(size)
        count *= size
    return index, count


def _varying(array: jax.Array) -> frozenset[Hashable]:
    return jax.typeof(array).manual_axis_type.varying


def is_replicated(array: jax.Array, name: Hashable) -> bool:
    """Whether JAX knows that the axis has several shards, which all hold the same `array`."""
    # Nothing varies under pmap, vmap and check_vma=False, not even the index.
    tracked = name in _varying(lax.axis_index(name))
    return tracked and lax.axis_size(name) > 1 and name not in _varying(array)


def require_paired_heads(key: jax.Array, value: jax.Array, head_names: Names) -> None:
    """Refuses several KV heads [..., S, K, D] that every shard of the query heads holds whole."""
    kv_heads = key.shape[-2]
    for name in head_names:
        for argument, array in (("key", key), ("value", value)):
            if kv_heads > 1 and is_replicated(array, name):
                raise ValueError(
                    f"{argument} has {kv_heads} heads that are the same on every shard of "
                    f"head_axis_name {name!r}, so each shard's query heads would pair with all of "
                    "them. Shard key and value over that axis too, after "
                    "jnp.repeat(x, shards // kv_heads, axis=-2) if they have too few heads"
                )
