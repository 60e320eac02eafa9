"""The token order that gives every shard of a causal ring the same amount of work."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jax_gqa._attention import arguments, explicit

ArrayT = TypeVar("ArrayT", np.ndarray, jax.Array)


def _checked_axis(x: Any, shards: Any, axis: Any) -> int:
    """Counted from the front, if the arguments fit together."""
    if not isinstance(x, np.ndarray | jax.Array):
        raise TypeError(f"x must be a JAX or NumPy array; got {arguments.describe(x)}")
    for name, value in (("shards", shards), ("axis", axis)):
        if not arguments.is_integer(value):
            raise TypeError(f"{name} must be a Python int; got {arguments.describe(value)}")
    if shards < 1:
        raise ValueError(f"shards must be at least 1; got {shards}")
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis must be an axis of x, which has shape {x.shape}; got {axis}")
    if x.shape[axis] % (2 * shards):
        raise ValueError(
            f"x must have a multiple of 2 * shards = {2 * shards} tokens along axis {axis}; "
            f"got shape {x.shape}"
        )
    return axis % x.ndim


def _chunk_order(shards: int) -> np.ndarray:
    rising = np.arange(shards)
    return np.stack([rising, 2 * shards - 1 - rising], axis=1).ravel()


@functools.cache  # so that jit sees the same function again
def _rearranger(shards: int, axis: int, inverse: bool) -> Callable[[Any], list[Any]]:
    order = np.argsort(_chunk_order(shards)) if inverse else _chunk_order(shards)
    order = order.astype(np.int32)  # JAX remembers this array's type, also if x64 is then switched

    def rearrange(x: Any) -> list[Any]:
        # A gather, because jax 0.10.2 can partition a flip along a sharded axis wrongly.
        chunk = x.shape[axis] // len(order)
        chunks = x.reshape(*x.shape[:axis], len(order), chunk, *x.shape[axis + 1 :])
        return [chunks.take(order, axis, mode="clip").reshape(x.shape)]

    return rearrange


def _rearranged(x: Any, shards: int, axis: int, inverse: bool) -> Any:
    x = arguments.unwrapped(x)
    axis = _checked_axis(x, shards, axis)
    rearrange = _rearranger(shards, axis, inverse)
    return (rearrange(x) if isinstance(x, np.ndarray) else explicit.left_to_xla(rearrange, x))[0]


def zigzag(x: ArrayT, shards: int, axis: int = 1) -> ArrayT:
    """Reorders a whole sequence for `ring_attention(..., layout="zigzag")`.

    Cuts `axis` into 2 * shards chunks, and orders them so that an even split gives shard r the
    chunks r and 2 * shards - 1 - r. Apply it once, before sharding, to tokens, targets, positions
    and segment ids. A NumPy array stays one, and on an Explicit mesh the sharding is kept.

    Example:
        >>> zigzag(np.arange(8), 2, axis=0)
        array([0, 1, 6, 7, 2, 3, 4, 5])
    """
    return _rearranged(x, shards, axis, inverse=False)


def unzigzag(x: ArrayT, shards: int, axis: int = 1) -> ArrayT:
    """The inverse of `zigzag`."""
    return _rearranged(x, shards, axis, inverse=True)
