"""Calls whose query heads stay on one axis, so that XLA can split them however it likes.

A reshape of N to [K, G] keeps a split into n shards only if one of K and n divides the other. Where
an Auto mesh allows another n, every array but k, v and their gradients has [1, N] for [K, G]. The
heads are then grouped on each device, once XLA has chosen the split.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jax_gqa._attention import buffers
from jax_gqa._attention.buffers import Arrays
from jax_gqa._attention.description import Description
from jax_gqa._attention.plan import Call
from jax_gqa._runtime import meshes

Function = Callable[[Arrays, Description], Arrays]

PER_KV_HEAD = ("key", "value", "key_grad", "value_grad")


def is_needed(query: jax.Array, key: jax.Array, value: jax.Array) -> bool:
    """Whether the mesh could split the heads of `query` [..., T, N, D] as [K, G] cannot be."""
    heads, kv_heads = query.shape[-2], key.shape[-2]
    if jax.export.is_symbolic_dim(heads + kv_heads) or query.size == 0 or key.size == 0:
        return False
    if meshes.explicit_split(jax.typeof(query))[-2]:
        return False
    known = [jax.typeof(x).sharding.mesh for x in (query, key, value)]
    return any(
        heads % n == 0 and kv_heads % n != 0 and n % kv_heads != 0
        for mesh in (*known, jax.sharding.get_abstract_mesh())
        for n in meshes.FreeAxes(mesh, mesh.auto_axes).shard_counts()
    )


def is_used(operands: Mapping[str, Any]) -> bool:
    return operands["query"].shape[-4] != operands["key"].shape[-3]


def _head_axis(name: str, array: Any) -> int:
    return array.ndim - len(buffers.AXES[name]) - 1


def _grouped_shape(name: str, array: Any, kv_heads: int) -> tuple[int, ...]:
    axis = _head_axis(name, array)
    batch, rest = array.shape[:axis], array.shape[axis + 1 :]
    if buffers.AXES[name][:1] != ("G",):
        return (*batch, kv_heads, *rest)
    if name in buffers.BROADCAST and rest[0] == 1:
        return array.shape
    return (*batch, kv_heads, rest[0] // kv_heads, *rest[1:])


def _grouped_description(description: Description) -> Description:
    """A sum over N is one over both K and G."""
    axes = set(description.summed_axes) - {-4}
    axes |= {-4} if -3 in axes else set()
    return dataclasses.replace(description, summed_axes=tuple(sorted(axes)))


def grouped_call(call: Call) -> Call:
    """The call that the kernels see on one device."""
    if not is_used(call.operands):
        return call
    kv_heads = call.operands["key"].shape[-3]
    operands, results = (
        {name: ShapedArray(_grouped_shape(name, x, kv_heads), x.dtype) for name, x in part.items()}
        for part in (call.operands, call.results)
    )
    return Call(call.kind, operands, results, _grouped_description(call.description))


def run_grouped(function: Function, arrays: Arrays, description: Description) -> Arrays:
    """Runs `function`, which takes grouped heads, on arrays that hold whole groups."""
    if not is_used(arrays):
        return function(arrays, description)

    def group(name: str, array: jax.Array) -> jax.Array:
        shape = _grouped_shape(name, array, arrays["key"].shape[-3])
        has_heads = buffers.AXES[name][:1] == ("G",)
        return array.reshape(shape) if has_heads else jnp.broadcast_to(array, shape)

    def ungroup(name: str, array: jax.Array) -> jax.Array:
        if name in PER_KV_HEAD:
            return array
        axis, shape = _head_axis(name, array), array.shape
        return array.reshape(*shape[:axis], 1, shape[axis] * shape[axis + 1], *shape[axis + 2 :])

    grouped = {name: group(name, array) for name, array in arrays.items()}
    results = function(grouped, _grouped_description(description))
    return {name: ungroup(name, array) for name, array in results.items()}


def kv_head_table(call: Call) -> jax.Array:
    """int32 [..., 1, N]: the KV head that each query head reads."""
    *leading, heads = call.operands["query"].shape[:-2]
    group = heads // call.operands["key"].shape[-3]
    return (jnp.arange(heads, dtype=jnp.int32) // group).reshape(*[1] * len(leading), heads)


def run_shard(kernel: Callable[[Arrays], Arrays], group: int, shards: Arrays) -> Arrays:
    """Runs one device's query heads. If they cut a group, it first picks the KV heads they read."""
    arrays = dict(shards)
    kv_head = arrays.pop("kv_head").ravel()
    held = arrays["key"].shape[-3]
    if kv_head.size == held * group:
        return kernel(arrays)
    chosen = kv_head[:: math.gcd(group, kv_head.size)] % held
    for name in ("key", "value"):
        arrays[name] = jnp.take(arrays[name], chosen, axis=-3, mode="clip")

    def summed(copies: jax.Array) -> jax.Array:
        wide = buffers.statistic_dtype(copies.dtype)
        total = jnp.zeros((*copies.shape[:-3], held, *copies.shape[-2:]), wide)
        # One copy at a time, because a scatter adds in no fixed order on a GPU.
        for index in range(chosen.size):
            copy = copies[..., index, :, :].astype(wide)
            copy += jax.lax.dynamic_index_in_dim(total, chosen[index], total.ndim - 3, False)
            total = jax.lax.dynamic_update_index_in_dim(total, copy, chosen[index], total.ndim - 3)
        return total.astype(copies.dtype)

    return {name: summed(x) if name in PER_KV_HEAD else x for name, x in kernel(arrays).items()}
