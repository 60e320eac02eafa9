"""The product and the softmax of plain JAX, whose derivatives round where the kernels do.

They take and give the wide type, so that JAX rounds no gradient. XLA drops the casts between them,
and stores the weights and the scores' gradient in 16 bits.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_gqa._core import meshes
from jax_gqa._core.recompute import linear


@jax.custom_jvp
def widened(array: Array, wide_copy: Array) -> Array:
    """The value of the first, and the derivative of the second, which is never read."""
    return array.astype(wide_copy.dtype)


widened.defjvp(lambda primals, tangents: (widened(*primals), tangents[1]))


def product(
    axes: str, left: Array, right: Array, scale: float | Array, dtype: np.dtype, precision: Any
) -> Array:
    """`scale` times an einsum over the last axes of two arrays, which are first rounded to `dtype`.

    In reverse mode the result's cotangent is rounded too, before a static scale multiplies it.
    Tangents are not, since float16 would lose small ones.
    """
    wide, (of_left, of_right, of_result) = left.dtype, re.split(",|->", axes)
    if isinstance(scale, jax.Array):  # it multiplies first, for which float16 lacks the range
        rounding = wide if dtype == np.float16 else dtype
        return scale.astype(wide) * product(axes, left, right, 1.0, rounding, precision)

    def einsum(*pair: Array) -> Array:
        formula = f"...{of_left},...{of_right}->...{of_result}"
        return scale * jnp.einsum(formula, *pair, precision=precision, preferred_element_type=wide)

    def pull(of_other: str, of_wanted: str) -> Callable[[Array, Array], Array]:
        formula = f"{of_result},{of_other}->{of_wanted}"
        return lambda other, grad: product(formula, grad, other, scale, dtype, precision)

    if dtype == wide:
        return einsum(left, right)
    multiply = jax.custom_jvp(lambda left, right: einsum(left.astype(dtype), right.astype(dtype)))
    multiply.defjvps(
        lambda x, _, __, right: linear(
            lambda y, x: einsum(x, y), pull(of_right, of_left), right, x
        ),
        lambda x, _, left, __: linear(einsum, pull(of_left, of_right), left, x),
    )
    return multiply(*meshes.vary_alike((left, right)))


def weight_sum(dtype: np.dtype) -> float:
    """Of a row. In float16, weights that add up to 1 would be subnormal."""
    return 2.0**15 if dtype == np.float16 else 1.0


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def softmax(scores: Array, dtype: np.dtype) -> Array:
    """Times `weight_sum`, and rounded to `dtype`. A row that sees no key is all -1.

    XLA makes one GPU kernel of this, and one of its transpose, only if each has a single result and
    a step of the form `x / sum(x)` or `x - max(x)`.
    """
    row_max = scores.max(axis=-1, keepdims=True)
    weights = weight_sum(dtype) * _shares(jnp.exp(scores - row_max))
    weights = jnp.where(row_max == -np.inf, -1, weights)
    if dtype != scores.dtype:  # XLA may undo a cast
        weights = lax.reduce_precision(weights, 8, jnp.finfo(dtype).nmant)
    return lax.optimization_barrier(weights.astype(dtype)).astype(scores.dtype)


def _shares(terms: Array) -> Array:
    return terms / terms.sum(axis=-1, keepdims=True)


@softmax.defjvp
def _softmax_tangent(dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Transposed, this takes delta as a mean of dP itself, so no rounding spoils dP - delta."""
    weights, (tangent,) = softmax(*primals, dtype), tangents
    shares = _shares(weights)
    mean = (shares * tangent).sum(axis=-1, keepdims=True)
    return weights, weight_sum(dtype) * shares * (tangent - mean)
