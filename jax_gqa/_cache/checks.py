"""Checks of a cache and a step's arguments. An array in the kernels' form is left as it is."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gqa._attention import mask
from jax_gqa._attention.spec import MAX_LENGTH
from jax_gqa._cache.spec import Request
from jax_gqa._cache.storage import LIMITS
from jax_gqa._core import arguments
from jax_gqa._core.arguments import AnyArray, require_shape

_INT32 = np.iinfo(np.int32)
CACHE_TYPES = (*arguments.FLOAT_TYPES, *LIMITS)


def _saturated(values: AnyArray) -> AnyArray:
    """As int32. What is out of range stays so, where a cast would wrap it around."""
    if values.dtype == np.int32:
        return values
    return arguments.shift_and_clip(values, 0, _INT32.min, _INT32.max)


def int32_array(name: str, value: Any) -> AnyArray:
    if arguments.is_integer(value):
        return np.asarray(min(max(int(value), _INT32.min), _INT32.max), np.int32)
    return _saturated(arguments.array_of(name, value, "integers", jnp.integer))


def positions_array(value: Any, shape: tuple[int, ...], axes: str = "batch, tokens") -> AnyArray:
    positions, note = int32_array("positions", value), f", which is [{axes}]"
    return arguments.broadcast(arguments.with_rank_of("positions", positions, shape, note), shape)


def counts_array(name: str, value: Any, batch: tuple[int, ...]) -> AnyArray:
    """int32 [B]"""
    counts = _saturated(arguments.per_sequence_integers(name, value, batch))
    return arguments.broadcast(counts, batch)


def layer_array(value: Any, lengths: AnyArray) -> AnyArray | None:
    if lengths.ndim == 1:
        if value is not None:
            raise ValueError("layer needs a cache with a layer axis; create one with layers=")
        return None
    layers = lengths.shape[1]
    if value is None:
        raise ValueError(f"layer must be given, because the cache has {layers} layers")
    layer = int32_array("layer", value)
    if layer.shape != ():
        raise ValueError(f"layer must be a scalar; got shape {layer.shape}")
    if not isinstance(layer, jax.core.Tracer) and not 0 <= int(layer) < layers:
        raise ValueError(f"layer must be from 0 to {layers - 1}; got {value}")
    return layer


def marks_array(name: str, value: Any, sizes: dict[str, Any]) -> AnyArray:
    """bool [B, T]"""
    marks = arguments.array_of(name, value, "bools, or of 0 and 1", jnp.bool_, jnp.integer)
    require_shape(name, marks, "BT", sizes)
    return marks.astype(bool)


def indices_array(name: str, value: Any, least: int, end: int) -> AnyArray:
    """int32 [n]. Those that can be read must be from `least` to below `end`."""
    value = np.zeros(0, np.int32) if isinstance(value, list | tuple) and not value else value
    if (indices := int32_array(name, value)).ndim > 1:
        raise arguments.wrong_shape(name, "at most one axis", indices)
    most = _INT32.max if jax.export.is_symbolic_dim(end) else end - 1
    if isinstance(indices, np.ndarray) and ((indices < least) | (indices > most)).any():
        raise ValueError(f"{name} must be from {least} to {end - 1}; got {indices}")
    return indices.reshape(-1)


def window_array(value: Any, causal: bool = True) -> AnyArray | None:
    """int32 (left, right), or None if it changes nothing. If causal, `right` hides nothing."""
    left, right = mask.window_sides(value)
    if isinstance(value, jax.core.Tracer) and value.shape == (2,):
        return int32_array("local_window_size", value)
    if causal and not isinstance(right, jax.Array):
        right = None if left is None else 0  # XLA would launch a kernel to fill in two equal sides
    if left is None and right is None:
        return None
    sides = (_INT32.max if side is None else side for side in (left, right))
    return arguments.stack_fields(*(int32_array("local_window_size", side) for side in sides))


def require_window_fits(stored: Request, local_window_size: Any, tokens: int) -> None:
    """A circular cache must hold a step's tokens and the window of the first, all at once."""
    if stored.oldest is None:
        return
    if (left := mask.window_sides(local_window_size)[0]) is None:
        raise ValueError(
            "local_window_size must have a left side, because a circular cache forgets older keys"
        )
    if isinstance(left, int) and left + tokens > stored.capacity:
        raise ValueError(
            f"a window of {left} earlier keys and a step of {tokens} tokens need a circular cache "
            f"with a capacity of {left + tokens}; got {stored.capacity}. Take shorter steps"
        )


def require_whole_rows(name: str, spec: Sequence[Any], paged: bool) -> None:
    """`spec` has the mesh axes over each axis of a cache's keys or values."""
    if any(spec[1 if paged else 2 :]):
        allowed = "first axis, the KV heads" if paged else "first two axes, batch and KV heads"
        raise ValueError(f"{name} may split a cache only over its {allowed}; got {tuple(spec)}")


def require_addressable(capacity: Any, pool_slots: Any = 0) -> None:
    """The kernels count a sequence's slots, and a layer's, in 32 bits."""
    if jax.export.is_symbolic_dim(capacity) or capacity > MAX_LENGTH:
        raise ValueError(
            f"cache must have a fixed capacity of at most {MAX_LENGTH} tokens for each "
            f"sequence; got {capacity}"
        )
    if not jax.export.is_symbolic_dim(pool_slots) and pool_slots > _INT32.max:
        raise ValueError(f"num_pages * page_size must be at most {_INT32.max}; got {pool_slots}")


def page_table_array(name: str, value: Any, sizes: dict[str, Any]) -> AnyArray:
    table = int32_array(name, value)
    require_shape(name, table, ("B", "pages per sequence"), sizes)
    if table.shape[1] == 0:
        raise ValueError(f"{name} must have at least one page for each sequence; got {table.shape}")
    return table


def lengths_array(cache: Any) -> AnyArray:
    lengths = int32_array("cache.lengths", cache.lengths)
    if lengths.ndim not in (1, 2):
        raise ValueError(f"cache.lengths must have shape [B] or [B, layers]; got {lengths.shape}")
    return lengths


def _scales(cache: Any, rows: dict[str, Any], sizes: dict[str, Any]) -> dict[str, AnyArray]:
    """By the names of a Request's fields. `rows` has the axes of the keys and of the values."""
    found: dict[str, AnyArray] = {}
    for name in "key", "value":
        label, scale = f"cache.{name}_scale", getattr(cache, f"{name}_scale")
        if (scale is not None) != (name in rows and cache.key.dtype in LIMITS):
            raise ValueError(
                f"{label} must be given exactly if cache.{name} has an 8-bit type; got "
                f"{arguments.describe(scale)} beside {arguments.describe(getattr(cache, name))}"
            )
        if scale is None:
            continue
        scale = arguments.float_array(label, scale)
        arguments.require_dtype(label, scale, np.dtype(np.float32), "its original")
        if is_fixed := cache.key_scale.ndim == 2:
            axes = ("K", "1" if scale.shape[-1:] == (1,) else rows[name][-1])
            require_shape(label, scale, axes, sizes, ", because cache.key_scale is fixed")
        else:
            require_shape(label, scale, rows[name][:-1], sizes, ", or if fixed [K, 1] or [K, D]")
        found[f"fixed_{name}_scale" if is_fixed else f"{name}_scales"] = scale
    return found


def value_dim_of(cache: Any) -> int:
    if cache.value is not None and cache.value_head_dim is None:
        return cache.value.shape[-1]
    if cache.value is not None or cache.value_head_dim is None:
        raise ValueError(
            "a cache must have either value or, if it is latent, value_head_dim; got "
            f"{arguments.describe(cache.value)} and {cache.value_head_dim}"
        )
    return latent_size(cache.value_head_dim, cache.key.shape[-1])


def latent_size(value_dim: Any, head_dim: int) -> int:
    if (value_dim := arguments.size("value_head_dim", value_dim)) > head_dim:
        raise ValueError(
            f"value_head_dim must be at most the head size, {head_dim}, because a latent cache's "
            f"values are the first channels of its keys; got {value_dim}"
        )
    return value_dim


def stored_arrays(cache: Any, dtype: np.dtype | None = None, **sizes: Any) -> Request:
    """A cache's fields, if they fit each other and the new tokens' type and B, K, D and Dv."""
    lengths, paged = lengths_array(cache), hasattr(cache, "page_table")
    layers = ("layers",) if lengths.ndim == 2 else ()
    slots = ("K", *layers, "pages", "page_size") if paged else ("B", "K", *layers, "C")
    require_shape("cache.lengths", lengths, ("B", *layers), sizes, " to fit the new tokens")
    rows = {"key": (*slots, "D")} | ({} if cache.value is None else {"value": (*slots, "Dv")})
    found: dict[str, Any] = {"lengths": lengths}
    for name, axes in rows.items():
        label = f"cache.{name}"
        array = found[f"{name}_cache"] = arguments.float_array(
            label, getattr(cache, name), CACHE_TYPES
        )
        if dtype is None or found["key_cache"].dtype in LIMITS:
            arguments.require_dtype(label, array, found["key_cache"].dtype, "cache.key's")
        else:
            advice = ". Cast the tokens, or create the cache with their type"
            arguments.require_dtype(label, array, dtype, "the new tokens'", advice)
        require_shape(label, array, axes, sizes, " to fit the new tokens and cache.lengths")
    key = found["key_cache"]
    if key.dtype in LIMITS and dtype == np.float64:
        raise TypeError(f"a cache of {key.dtype} takes tokens of 16 or 32 bits; got float64")
    if paged:
        found["page_table"] = page_table_array("cache.page_table", cache.page_table, sizes)
    elif cache.oldest is not None:
        found["oldest"] = int32_array("cache.oldest", cache.oldest)
        require_shape("cache.oldest", found["oldest"], ("B", *layers), sizes)
    stored = Request.of(**found, **_scales(cache, rows, sizes))
    # A reader of a circular cache counts two laps.
    laps = 1 if stored.oldest is None else 2
    require_addressable(laps * stored.capacity, key.shape[-3] * key.shape[-2] if paged else 0)
    return stored
