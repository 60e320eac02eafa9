"""Query heads that XLA might shard in a way that [K, G] cannot hold.

A reshape of N to [K, G] keeps a split into n shards only if one of K and n divides the other. Where
N has another divisor n, a call stays ungrouped: every array but k, v and their gradients has [1, N]
for [K, G]. It is grouped in lowering, which knows the devices, or on each device once XLA has
chosen the split. Plain JAX and rings repeat the KV heads instead.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_gqa._attention.spec import Inputs, Spec
from jax_gqa._core import meshes
from jax_gqa._core.operands import Operands

In = TypeVar("In", bound=Inputs)
Out = TypeVar("Out", bound=Operands)

PER_KV_HEAD = ("key", "value", "key_grad", "value_grad", "key_tangent", "value_tangent")


def lost_splits(heads: int, query: jax.Array, key: jax.Array, kv_heads: int) -> set[int]:
    """The numbers of shards that XLA might give the heads, and that [K, G] cannot stand for."""
    # A trace that sees no mesh may still be lowered for one, which only `in_shardings` names.
    seen = [jax.typeof(x).sharding.mesh for x in (query, key)] + [jax.sharding.get_abstract_mesh()]
    if 0 in query.shape + key.shape or any(not x.empty and not x.auto_axes for x in seen):
        return set()
    return {n for n in range(2, heads + 1) if heads % n == 0 and kv_heads % n and n % kv_heads}


def is_needed(query: jax.Array, key: jax.Array) -> bool:
    """For [..., T, N, D] and [..., S, K, D]."""
    is_explicit = bool(meshes.split_of(query)[-2])
    return not is_explicit and bool(lost_splits(query.shape[-2], query, key, key.shape[-2]))


def repeats(heads: int, query: jax.Array, key: jax.Array, kv_heads: int) -> int:
    """How often to repeat each KV head, so that XLA need not gather the query to group it."""
    lost = lost_splits(heads, query, key, kv_heads)
    possible = meshes.FreeAxes.while_tracing(query, key).shard_counts() if lost else set()
    return math.lcm(kv_heads, *lost & possible) // kv_heads


def _repeat(array: jax.Array, copies: int, axis: int) -> jax.Array:
    """Along a negative axis. Its derivative is a select and a sum, whose transpose XLA shards as an
    all-reduce. For that of `jnp.repeat` it would gather every copy.
    """
    heads = array.shape[axis]
    chosen = np.arange(heads * copies)[:, None] // copies == np.arange(heads)
    chosen = chosen.reshape(*[1] * (array.ndim + axis), *chosen.shape, *[1] * (-axis - 1))
    repeat = jax.custom_jvp(lambda x: jnp.repeat(x, copies, axis))
    repeat.defjvps(lambda x, *_: jnp.where(chosen, jnp.expand_dims(x, axis - 1), 0).sum(axis))
    return array if copies == 1 else repeat(array)


def repeated_kv(query: jax.Array, key: jax.Array, value: jax.Array) -> list[jax.Array]:
    """For [..., T, N, D] and [..., S, K, D]."""
    count = repeats(query.shape[-2], query, key, key.shape[-2]) if is_needed(query, key) else 1
    return [_repeat(x, count, -2) for x in (key, value)]


def is_ungrouped(inputs: Inputs) -> bool:
    return inputs.query.shape[-4] != inputs.key.shape[-3]


def grouped(inputs: In, copies: int = 1) -> In:
    kv_heads = inputs.key.shape[-3] * copies

    def group(name: str, array: jax.Array) -> jax.Array:
        declared = inputs.fields()[name]
        axis = array.ndim - len(declared.axes) - 1
        batch, rest = array.shape[:axis], array.shape[axis + 1 :]
        if name in PER_KV_HEAD:
            return _repeat(array, copies, -3)
        if declared.axes[:1] != ("G",):
            return jnp.broadcast_to(array, (*batch, kv_heads, *rest))
        if declared.broadcast and rest[0] == 1:
            return array
        shape = (*batch, kv_heads, rest[0] // kv_heads, *rest[1:])
        split, mesh = meshes.split_of(array), jax.typeof(array).sharding.mesh
        sharding = meshes.sharding_of(mesh, split) if any(split) else None
        return array.reshape(shape, out_sharding=sharding)

    return inputs.map(group) if is_ungrouped(inputs) else inputs


def run_grouped(
    function: Callable[[In, Spec], Out], inputs: In, spec: Spec, copies: int = 1
) -> Out:
    """Runs `function`, which takes grouped heads, on arrays that hold whole groups."""
    if not is_ungrouped(inputs):
        return function(inputs, spec)
    summed = set(spec.summed_axes) - {-4}
    summed |= {-4} if -3 in summed else set()  # a sum over N is one over both K and G
    results = function(grouped(inputs, copies), spec.replace(summed_axes=tuple(sorted(summed))))

    def ungroup(name: str, array: Any) -> jax.Array:
        if name in PER_KV_HEAD:
            given = getattr(inputs, name.removesuffix("_grad"))
            return jax.vjp(lambda x: _repeat(x, copies, -3), given)[1](array)[0]
        axis = array.ndim - len(results.fields()[name].axes) - 1
        return jnp.expand_dims(jax.lax.collapse(array, axis, axis + 2), axis)

    return results.map(ungroup)
