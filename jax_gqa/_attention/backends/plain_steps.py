"""The product and the softmax of plain JAX, whose derivatives round where the kernels do.

They take and give the wide type, so that JAX rounds no gradient. XLA drops the casts between them,
and stores the weights and the scores' gradient in 16 bits.
"""

import functools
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
    axes: tuple[str, str, str],
    left: Array,
    right: Array,
    dtype: np.dtype,
    precision: Any,
    scale: float,
) -> Array:
    """`scale` times the einsum of two arrays that are first rounded to `dtype`.

    `axes` labels the last axes of both and of the result. In reverse mode the result's cotangent is
    rounded too, before it is scaled. Tangents are not, since float16 would lose small ones.
    """

    def einsum(left: Array, right: Array) -> Array:
        formula = "...{},...{}->...{}".format(*axes)
        return scale * jnp.einsum(
            formula, left, right, precision=precision, preferred_element_type=wide
        )

    wide = left.dtype
    if dtype == wide:
        return einsum(left, right)
    again = functools.partial(product, dtype=dtype, precision=precision, scale=scale)
    of_left, of_right, of_result = axes
    multiply = jax.custom_jvp(lambda left, right: einsum(left.astype(dtype), right.astype(dtype)))
    multiply.defjvps(
        lambda tangent, _, left, right: linear(
            lambda right, x: einsum(x, right),
            lambda right, grad: again((of_result, of_right, of_left), grad, right),
            right,
            tangent,
        ),
        lambda tangent, _, left, right: linear(
            einsum,
            lambda left, grad: again((of_result, of_left, of_right), grad, left),
            left,
            tangent,
        ),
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
