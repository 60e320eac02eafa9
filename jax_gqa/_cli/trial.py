"""One ragged, causal attention call, run on a kernel and in float64 NumPy."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_gqa
from jax_gqa._attention import dropout

# Several tiles each way, none of them a whole number, and every valid query sees a key.
_BATCH, _QUERIES, _KEYS, _KV_HEADS, _GROUP = 2, 200, 333, 2, 3
_QUERY_OFFSET = _KEYS - _QUERIES
_KEY_LENGTHS = np.array([_KEYS, 150], np.int32)
SEED = 0x0123456789ABCDEF

_RESULTS = ("output", "dq", "dk", "dv")


@dataclasses.dataclass(frozen=True)
class Variant:
    dtype: np.dtype
    head_dim: int
    dropout_rate: float


def error_bound(dtype: np.dtype) -> float:
    """What unfused attention in `dtype` stays well within, as a relative RMS error."""
    # A 16-bit type is summed in float32. The wider types round at every addition.
    return (1.5 if dtype.itemsize == 2 else 16) * float(jnp.finfo(dtype).eps)


def output_and_grads(attend: Callable[..., jax.Array], *arrays: jax.Array) -> list[jax.Array]:
    """`arrays` are query, key, value and the output's gradient."""
    output, pullback = jax.vjp(attend, *arrays[:3])
    return [output, *pullback(arrays[3])]


def distances(results: Sequence[Any], expected: Sequence[Any]) -> dict[str, float]:
    """The RMS error of the output and of each gradient, over that result's RMS."""
    wide = (
        [np.asarray(array).astype(np.float64) for array in side] for side in (results, expected)
    )
    return {
        name: float(np.linalg.norm(actual - exact) / np.linalg.norm(exact))
        for name, actual, exact in zip(_RESULTS, *wide, strict=True)
    }


def _on_the_kernel(variant: Variant, arrays: list[np.ndarray]) -> list[np.ndarray]:
    def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        return jax_gqa.attention(
            query,
            key,
            value,
            is_causal=True,
            query_offset=_QUERY_OFFSET,
            key_value_seq_lengths=_KEY_LENGTHS,
            dropout_rate=variant.dropout_rate,
            dropout_seed=SEED,
            implementation="native",
        )

    with jax.enable_x64(variant.dtype == np.float64):
        return jax.device_get(jax.jit(functools.partial(output_and_grads, attend))(*arrays))


def _in_float64(variant: Variant, arrays: list[np.ndarray]) -> list[np.ndarray]:
    query, key, value, output_grad = (array.astype(np.float64).swapaxes(1, 2) for array in arrays)
    key, value = key.repeat(_GROUP, axis=1), value.repeat(_GROUP, axis=1)
    scale = variant.head_dim**-0.5

    rows, columns = np.ogrid[:_QUERIES, :_KEYS]
    visible = (columns <= rows + _QUERY_OFFSET) & (columns < _KEY_LENGTHS[:, None, None, None])
    weights = visible * np.exp(scale * query @ key.swapaxes(2, 3))
    weights /= weights.sum(axis=-1, keepdims=True)
    kept = jax_gqa.dropout_mask(weights.shape, variant.dropout_rate, dropout_seed=SEED)
    dropped = weights * np.asarray(kept) * dropout.keep_rule(variant.dropout_rate)[1]

    pulled = dropped * (output_grad @ value.swapaxes(2, 3))
    scores_grad = scale * (pulled - weights * pulled.sum(axis=-1, keepdims=True))

    def sum_groups(grad: np.ndarray) -> np.ndarray:
        return grad.reshape(_BATCH, _KV_HEADS, _GROUP, _KEYS, -1).sum(axis=2)

    results = (
        dropped @ value,
        scores_grad @ key,
        sum_groups(scores_grad.swapaxes(2, 3) @ query),
        sum_groups(dropped.swapaxes(2, 3) @ output_grad),
    )
    return [result.swapaxes(1, 2) for result in results]


def relative_errors(variant: Variant) -> dict[str, float]:
    generator = np.random.default_rng(0)
    like_query = (_BATCH, _QUERIES, _KV_HEADS * _GROUP, variant.head_dim)
    like_key = (_BATCH, _KEYS, _KV_HEADS, variant.head_dim)
    arrays = [
        generator.standard_normal(shape).astype(variant.dtype)
        for shape in (like_query, like_key, like_key, like_query)
    ]
    return distances(_on_the_kernel(variant, arrays), _in_float64(variant, arrays))
