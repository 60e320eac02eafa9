"""`lax.ppermute` of several arrays as one transfer.

XLA's GPU scheduler keeps one transfer in flight at a time. Given several, it overlaps one of them
with the kernel call and waits for the others.
"""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Names = tuple[Hashable, ...]
Pairs = tuple[tuple[int, int], ...]


def _as_words(array: jax.Array, word: np.dtype) -> jax.Array:
    """[..., C] -> [..., C * words in an element]"""
    return lax.collapse(lax.bitcast_convert_type(array, word), array.ndim - 1)


def _from_words(words: jax.Array, like: jax.Array) -> jax.Array:
    if words.itemsize != like.itemsize:
        words = words.reshape(*like.shape, like.itemsize // words.itemsize)
    return lax.bitcast_convert_type(words, like.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def permute(arrays: Any, names: Names, pairs: Pairs) -> Any:
    """`arrays` is a pytree whose leaves may differ in type and in their last axis."""
    leaves, structure = jax.tree.flatten(arrays)
    word = np.dtype(f"uint{8 * min(leaf.itemsize for leaf in leaves)}")
    parts = [_as_words(leaf, word) for leaf in leaves]
    arrived = lax.ppermute(jnp.concatenate(parts, axis=-1), names, pairs)
    ends = np.cumsum([part.shape[-1] for part in parts[:-1]], dtype=int)
    return jax.tree.unflatten(
        structure, map(_from_words, jnp.split(arrived, ends, axis=-1), leaves)
    )


@permute.defjvp
def _permute_jvp(names: Names, pairs: Pairs, primals: Any, tangents: Any) -> tuple[Any, Any]:
    def moved(tangent: jax.Array) -> jax.Array:
        of_integers = tangent.dtype == jax.dtypes.float0
        return tangent if of_integers else lax.ppermute(tangent, names, pairs)

    return permute(primals[0], names, pairs), jax.tree.map(moved, tangents[0])
