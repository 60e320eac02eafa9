"""`compute_dtype=float8_e4m3fn`: the argument, and the rounding in plain JAX.

docs/internals/float8.md gives the reasons. kernels/attention/sm90/float8/ does the same.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_gqa._attention import mask
from jax_gqa._attention.spec import Inputs, Outputs, Spec
from jax_gqa._core import arguments

_FLOAT8 = np.dtype(jnp.float8_e4m3fn)
_SAMPLES = 64  # keys, from which the center is taken
_SHIFT_CHANNELS = 3  # of bfloat16, which hold a float32 between them


def checked(spec: Spec, compute_dtype: Any, dtype: np.dtype) -> Spec:
    """`dtype` is the query's."""
    if compute_dtype is None:
        return spec
    arguments.float_type("compute_dtype", compute_dtype, (_FLOAT8,))
    if dtype.itemsize != 2:
        raise TypeError(f"compute_dtype is for bfloat16 or float16 arrays; got {dtype} ones")
    if spec.batch_invariant:
        raise ValueError(
            "batch_invariant takes no compute_dtype, because how a key is rounded depends on the "
            "other keys of its sequence, and cached_attention has no float8 products to agree with"
        )
    return spec.replace(float8=True)


def restores_center(inputs: Inputs, spec: Spec) -> bool:
    """Whether a result changes when all of a row's scores move alike."""
    returns_scores = spec.returns_lse or spec.returns_max_logit
    return bool(returns_scores or spec.softcap or spec.score_mod or inputs.sinks is not None)


def key_samples(inputs: Inputs) -> Array:
    """int32 [..., K, samples]: the indices of keys that are no padding, or -1 where those run out.

    They lie closer near the start, which more queries see.
    """
    keys, count = inputs.key.shape[-2], inputs.bounds[..., 1, None]
    if inputs.key_segments is not None:
        so_far = jnp.cumsum(mask.real_tokens(inputs, keys, of_keys=True), -1, np.int32)
        count = so_far[..., -1:]
    steps = lax.broadcasted_iota(np.int32, (*count.shape[:-1], _SAMPLES), count.ndim - 1)
    spare, square = jnp.maximum(count - _SAMPLES, 0), _SAMPLES**2
    indices = steps + spare // square * steps**2 + spare % square * steps**2 // square
    exists = indices < count
    if inputs.key_segments is not None:
        indices = (so_far[..., None, :] <= indices[..., None]).sum(-1, np.int32)
    return jnp.where(exists, indices, -1)


def _key_center(inputs: Inputs) -> Array:
    """float32 [..., K, D]: what the keys have in common, which the softmax ignores.

    One huge key would move a plain mean, and spoil even the queries that cannot see it. So this is
    the mean of the sampled keys that are from once to twice as long as the second shortest.
    """
    indices = jnp.broadcast_to(key_samples(inputs), (*inputs.key.shape[:-2], _SAMPLES))
    keys = jnp.take_along_axis(inputs.key, indices[..., None], -2, mode="clip").astype(np.float32)
    lengths = abs(keys).sum(-1)
    usable = (indices >= 0) & (lengths > 0) & (lengths < 2.0**120)  # which NaN is not
    lengths = jnp.where(usable, lengths, np.inf)
    rank = (lengths[..., None, :] <= lengths[..., None]).sum(-1, np.int32)
    anchor = jnp.where(rank >= 2, lengths, np.inf).min(-1, keepdims=True)
    chosen = usable & (anchor <= lengths) & (lengths <= 2 * anchor)
    count = jnp.maximum(chosen.sum(-1, np.float32, keepdims=True), 1)
    return jnp.where(chosen[..., None], keys, 0).sum(-2) / count


def _rounded(tokens: Array) -> Array:
    """float32 -> bfloat16, which holds exactly a float8 times its token's power of two."""
    largest = jnp.where(jnp.isnan(tokens), 0, abs(tokens)).max(-1, keepdims=True)
    exponent = jnp.maximum((lax.bitcast_convert_type(largest, np.int32) >> 23) - 7, 1)
    scale, inverse = (
        lax.bitcast_convert_type(x << 23, np.float32) for x in (exponent, 254 - exponent)
    )
    scaled = tokens * inverse
    # XLA may drop a pair of casts, but not these. Below 2^-6 float8 has equal steps.
    small = lax.round(scaled * 2**9, lax.RoundingMethod.TO_NEAREST_EVEN) / 2**9
    rounded = jnp.where(abs(scaled) < 2**-6, small, lax.reduce_precision(scaled, 8, 3))
    return jnp.where(jnp.isinf(tokens), np.nan, rounded * scale).astype(jnp.bfloat16)


def _with_shift(inputs: Inputs, query: Array, key: Array, center: Array) -> tuple[Array, Array]:
    """With further channels, whose product is that of the unrounded query and the center."""
    *batch, kv_heads, group, _, channels = query.shape
    of_heads = jnp.repeat(center, kv_heads * group // center.shape[-2], -2)
    of_rows = of_heads.reshape(*batch, kv_heads, group, 1, channels)
    left, parts = (inputs.query.astype(np.float32) * of_rows).sum(-1, keepdims=True), []
    for _ in range(_SHIFT_CHANNELS):
        parts.append(lax.reduce_precision(left, 8, 7))
        left -= parts[-1]
    ones = [jnp.ones_like(key[..., :1])] * _SHIFT_CHANNELS
    shift = [part.astype(query.dtype) for part in parts]
    return jnp.concatenate([query, *shift], -1), jnp.concatenate([key, *ones], -1)


def in_wider_products(
    forward: Callable[[Inputs, Spec], Outputs], inputs: Inputs, spec: Spec
) -> Outputs:
    """Rounds the tokens to float8, and leaves the rest to a 16-bit `forward`."""
    dtype, center = inputs.query.dtype, _key_center(inputs)
    query, key, value = (x.astype(np.float32) for x in (inputs.query, inputs.key, inputs.value))
    query, key, value = map(_rounded, (query, key - center[..., None, :], value))
    if restores_center(inputs, spec):
        query, key = _with_shift(inputs, query, key, center)
    outputs = forward(inputs.replace(query=query, key=key, value=value), spec.replace(float8=False))
    if outputs.output.dtype == dtype:
        return outputs
    most = float(jnp.finfo(dtype).max)  # which rounding may have passed
    return outputs.replace(output=outputs.output.astype(np.float32).clip(-most, most).astype(dtype))
