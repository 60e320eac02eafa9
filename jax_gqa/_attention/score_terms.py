"""Checks the arguments that change or hide scores, and lays them out as buffers.py says."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gqa._attention import arguments, explicit
from jax_gqa._attention.arguments import AnyArray, Sizes

_FARTHEST_OFFSET = 2**30  # so that a distance between positions fits in 32 bits


def checked_softcap(softcap: Any) -> float | None:
    if softcap is None:
        return None
    cap = arguments.static_number("softcap", softcap)
    if not 2.0**-60 <= cap <= 2.0**60:
        raise ValueError(f"softcap must be positive (2**-60 to 2**60), or None; got {softcap}")
    return cap


def scalar_scale(scale: Any) -> Any:
    """Without the axes of an array that holds one number. It stays traced, or known."""
    scale = arguments.unwrapped(scale)
    if isinstance(scale, np.ndarray | jax.Array) and scale.size == 1:
        return (scale if isinstance(scale, jax.core.Tracer) else np.asarray(scale)).reshape(())
    return scale


def traced_scale(scale: Any, wide: np.dtype) -> jax.Array:
    if scale.shape != () or not jnp.isdtype(scale.dtype, ("real floating", "integral")):
        raise TypeError(f"scale must be a real scalar; got {arguments.describe(scale)}")
    return scale.astype(wide)


def scale_table(scale: jax.Array, sizes: Sizes, wide: np.dtype) -> jax.Array:
    """A traced scale as [..., K]."""
    return jnp.broadcast_to(traced_scale(scale, wide), (*sizes.batch, sizes.kv_heads))


def per_head(name: str, value: Any, sizes: Sizes) -> AnyArray:
    """One number for each query head, [N]."""
    array = arguments.array_of(name, value, "real numbers", jnp.floating, jnp.integer)
    if array.shape != (sizes.heads,):
        raise ValueError(
            f"{name} must have shape ({sizes.heads},), one for each query head; got {array.shape}"
        )
    return array


def _ready_for_gradient(array: AnyArray) -> AnyArray:
    traced = isinstance(array, jax.core.Tracer)
    return explicit.on_current_mesh(jnp.asarray(array)) if traced else array


def head_table(name: str, value: Any, sizes: Sizes, wide: np.dtype) -> jax.Array:
    """[N] as [..., K, G]."""
    given = _ready_for_gradient(per_head(name, value, sizes))
    array = explicit.with_heads_grouped(given, -1, sizes.kv_heads)
    grouped = jnp.asarray(array, wide).reshape(sizes.kv_heads, sizes.group)
    return jnp.broadcast_to(grouped, (*sizes.batch, *grouped.shape))


def offset_table(query_offset: Any, sizes: Sizes) -> AnyArray:
    """int32 [..., K]"""
    offset = arguments.per_sequence_integers("query_offset", query_offset, sizes.batch)
    clipped = arguments.shift_and_clip(offset, 0, -_FARTHEST_OFFSET, _FARTHEST_OFFSET)
    xp = arguments.array_module(clipped, shape=sizes.batch)
    return xp.broadcast_to(clipped[..., None], (*sizes.batch, sizes.kv_heads))


def _per_score(name: str, array: AnyArray, sizes: Sizes) -> jax.Array:
    """Broadcastable to [..., N, T, S] -> [..., K, G, T, S], with 1 for the axes that it lacks."""
    full = (*sizes.batch, sizes.heads, sizes.queries, sizes.keys)
    shape = (*[1] * (len(full) - array.ndim), *array.shape)
    if not sizes.batch and shape[:-3] == (1,):  # as jax.nn takes it for inputs with no batch axis
        shape = shape[1:]
    if len(shape) != len(full) or any(a not in (1, b) for a, b in zip(shape, full, strict=True)):
        raise ValueError(
            f"{name} must be broadcastable to {full}, which is [batch, heads, queries, keys]; "
            f"got {array.shape}"
        )
    heads = (1, 1) if shape[-3] == 1 else (sizes.kv_heads, sizes.group)
    return jnp.reshape(
        explicit.with_heads_grouped(array.reshape(shape), -3, sizes.kv_heads),
        (*shape[:-3], *heads, *shape[-2:]),
    )


def bias_array(bias: Any, sizes: Sizes, wide: np.dtype) -> jax.Array:
    given = arguments.array_of("bias", bias, "floats or integers", jnp.floating, jnp.integer)
    if jnp.issubdtype(given.dtype, jnp.integer):
        given = given.astype(wide)
    array = _per_score("bias", _ready_for_gradient(given), sizes)
    if 2 <= array.dtype.itemsize <= wide.itemsize:
        return array
    if array.dtype.itemsize == 1:
        return array.astype(jnp.bfloat16)
    # A finite float64 must stay a number, not become the -inf that hides a key.
    limit = jnp.finfo(wide).max
    return jnp.where(jnp.isinf(array), array, jnp.clip(array, -limit, limit)).astype(wide)


def mask_array(mask: Any, sizes: Sizes) -> jax.Array:
    array = arguments.array_of("mask", mask, "bools, True where a key is visible", jnp.bool_)
    return _per_score("mask", array, sizes)
