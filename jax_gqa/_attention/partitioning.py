"""Divides a kernel call among devices, over the query's batch and head axes [..., K, G].

| The mesh's free axes | The call                                       | Divided by              |
|----------------------|------------------------------------------------|-------------------------|
| hold one device      | any                                            | nothing                 |
| are all Explicit     | any                                            | `shard_map`             |
| otherwise            | every array has all the axes that may be split | XLA's batch partitioner |
| otherwise            | an array is shared along such an axis          | `custom_partitioning`   |

The batch partitioner needs no wrapper (see custom_call.py), but would cut a shared array as if it
had the full size. The two wrappers run the call on each device's shard, and then sum each result
over the devices that share it. A call with ungrouped heads (see ungrouped.py) is of the last kind.
"""

import dataclasses
import functools
import hashlib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from jax_gqa._attention import buffers, ungrouped
from jax_gqa._attention.buffers import Arrays
from jax_gqa._attention.plan import Call, Plan
from jax_gqa._runtime import custom_call, meshes, native
from jax_gqa._runtime.errors import ShardingWarning

Kernel = Callable[[Arrays], Arrays]


def _head_shape(call: Call) -> tuple[int, ...]:
    """[..., K, G]"""
    return call.operands["query"].shape[:-2]


def _own_axes(call: Call, name: str) -> list[int]:
    """The axes of [..., K, G] that an array has in full. It is shared along the others."""
    shape, heads = {**call.operands, **call.results}[name].shape, _head_shape(call)
    count = len(heads) if buffers.AXES[name][:1] == ("G",) else len(heads) - 1
    return [axis for axis in range(count) if shape[axis] == heads[axis]]


def _has_own_kv_axis(call: Call, name: str) -> bool:
    return name in ungrouped.PER_KV_HEAD and ungrouped.is_used(call.operands)


def _cuts(call: Call, name: str, split: Sequence[Any], mesh: Any) -> list[tuple[Any, ...]]:
    """The mesh axes over an array's own [..., K, G], when the query's is split as `split`."""
    own = _own_axes(call, name)
    cuts = [names if axis in own else () for axis, names in enumerate(split)]
    if _has_own_kv_axis(call, name):
        # KV heads follow the major axes of the query heads for as long as those divide them.
        names = split[-1]
        while call.operands["key"].shape[-3] % math.prod(mesh.shape[x] for x in names) != 0:
            names = names[:-1]
        cuts[-2] = names
    return cuts


def _specs(
    call: Call, types: Mapping[str, ShapedArray], split: Sequence[Any], mesh: Any
) -> dict[str, PartitionSpec]:
    """How the arrays are split when [..., K, G] is split over the mesh axes in `split`."""

    def spec(name: str) -> PartitionSpec:
        cuts, rank = _cuts(call, name, split, mesh), types[name].ndim
        return PartitionSpec(*(names or None for names in [*cuts, *[()] * rank][:rank]))

    return {name: spec(name) for name in types}


def _run_and_sum(
    call: Call,
    kernel: Kernel,
    split: Sequence[tuple[Any, ...]],
    mesh: Any,
    psum: Callable[[jax.Array, tuple[Any, ...]], jax.Array],
    shards: Arrays,
) -> Arrays:
    results = dict(kernel(shards))
    for name, result in results.items():
        own = {x for names in _cuts(call, name, split, mesh) for x in names}
        sharers = tuple(x for names in split for x in names if x not in own)
        results[name] = psum(result, sharers) if sharers else result
    return results


def _by_shard_map(call: Call, kernel: Kernel) -> Kernel:
    query = call.operands["query"]
    mesh, split = query.sharding.mesh, meshes.explicit_split(query)[:-2]
    specs = _specs(call, call.operands, split, mesh)
    mapped = jax.shard_map(
        functools.partial(_run_and_sum, call, kernel, split, mesh, lax.psum),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=_specs(call, call.results, split, mesh),
        check_vma=False,
    )
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}

    def divided(arrays: Arrays) -> Arrays:
        with jax.sharding.use_abstract_mesh(mesh):
            return mapped(jax.sharding.reshard(arrays, shardings))

    return divided


def _sharding_rule(call: Call) -> dict[str, Any]:
    """Each axis that cannot be split, or has size 1 and stands for all, is a factor of its own."""
    whole: list[str] = []

    def factors(name: str, aval: ShapedArray) -> str:
        own = {axis: f"axis_{axis}" for axis in _own_axes(call, name)}
        if _has_own_kv_axis(call, name):
            own[aval.ndim - 3] = "kv_heads"
        whole.extend(f"{name}_{axis}" for axis in range(aval.ndim) if axis not in own)
        return " ".join(own.get(axis, f"{name}_{axis}") for axis in range(aval.ndim))

    sides = (
        ", ".join(factors(name, aval) for name, aval in types.items())
        for types in (call.operands, call.results)
    )
    return {"sharding_rule": " -> ".join(sides), "need_replication_factors": tuple(whole)}


def _grid(call: Call, operands: Mapping[str, Any], free: meshes.FreeAxes) -> meshes.Grid:
    """Follows the query, or the keys if they have their own head axis and are split further."""
    grid = meshes.Grid.of(operands["query"], _head_shape(call), free)
    if not ungrouped.is_used(call.operands) or grid.split[-1]:
        return grid
    by_key = meshes.Grid.of(operands["key"], call.operands["key"].shape[:-2], free)
    *batch, heads = by_key.split
    if heads and sum(map(len, by_key.split)) > sum(map(len, grid.split)):
        return dataclasses.replace(by_key, split=[*batch, (), heads])
    return grid


def _by_callback(call: Call, plan: Plan, kernel: Kernel, free: meshes.FreeAxes) -> Kernel:
    """XLA calls `partition` while it compiles, once it has chosen the query's sharding."""
    if ungrouped.is_used(call.operands):
        heads = _head_shape(call)
        table = ShapedArray((*[1] * (len(heads) - 1), heads[-1]), "int32")
        call = dataclasses.replace(call, operands={**call.operands, "kv_head": table})
        group = heads[-1] // call.operands["key"].shape[-3]
        kernel = functools.partial(ungrouped.run_shard, kernel, group)

    def flat(function: Kernel, *arrays: jax.Array) -> list[jax.Array]:
        with meshes.no_mesh():
            results = function(dict(zip(call.operands, arrays, strict=True)))
        return [results[name] for name in call.results]

    def partition(_mesh: Any, operands: Sequence[Any], _results: Any) -> tuple[Any, ...]:
        grid = _grid(call, dict(zip(call.operands, operands, strict=True)), free)

        def shardings(types: Mapping[str, ShapedArray]) -> list[NamedSharding]:
            specs = _specs(call, types, grid.split, grid.mesh)
            return [NamedSharding(grid.mesh, spec) for spec in specs.values()]

        local = functools.partial(_run_and_sum, call, kernel, grid.split, grid.mesh, grid.psum)
        results, operands = shardings(call.results), tuple(shardings(call.operands))
        return free.mesh, functools.partial(flat, local), results, operands

    wrapped = custom_partitioning(lambda *arrays: flat(kernel, *arrays))
    wrapped.def_partition(
        partition,
        infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
        decode_shardings=False,
        **_sharding_rule(call),
    )
    # The compilation cache's key cannot see into the callback, so this stands for what it emits.
    contents = (native.target_name(call.kind), [*call.operands], call.description, plan.attributes)
    tag = hashlib.sha256(repr(contents).encode()).hexdigest()

    def divided(arrays: Arrays) -> Arrays:
        if "kv_head" in call.operands:
            arrays = {**arrays, "kv_head": ungrouped.kv_head_table(call)}
        with set_xla_metadata(jax_gqa_call=f"sha256:{tag}"):
            results = wrapped(*(arrays[name] for name in call.operands))
        return dict(zip(call.results, results, strict=True))

    return divided


def _may_split_a_shared_axis(call: Call, free: meshes.FreeAxes) -> bool:
    *leading, group = _head_shape(call)
    for name in (*call.operands, *call.results):
        if not set(range(len(leading))) <= set(_own_axes(call, name)):
            return True
    # Shards that divide the query heads but not the KV heads cut a group, which shares k and v.
    kv_heads = leading[-1]
    return any(kv_heads * group % n == 0 and kv_heads % n != 0 for n in free.shard_counts())


def _warn(call: Call, message: str) -> None:
    if call.kind == "forward":  # a backward pass always follows one
        warnings.warn(
            f"jax_gqa.attention on an Auto mesh, with {message}. An Explicit mesh or a shard_map "
            "over all axes has no such limit",
            ShardingWarning,
            stacklevel=1,
        )


def lower_divided(
    context: mlir.LoweringRuleContext, call: Call, plan: Plan, kernel: Kernel, values: Sequence[Any]
) -> Sequence[Any] | None:
    """Emits `kernel` for each device's shard. None if the undivided FFI call is the one to emit."""
    free = meshes.FreeAxes.of(context)
    if free.devices == 1:
        return None
    if call.operands["query"].sharding.mesh.are_all_axes_explicit:
        divided = _by_shard_map(call, kernel)

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            results = divided(dict(zip(call.operands, arrays, strict=True)))
            return [results[name] for name in call.results]

        return mlir.lower_fun(flat, multiple_results=True)(context, *values)

    if jax.export.is_symbolic_dim(sum(math.prod(x.shape) for x in call.operands.values())):
        _warn(call, "symbolic shapes, gathers its inputs onto every device")
        return None
    if not _may_split_a_shared_axis(call, free):
        return None
    shared = "a shared bias or mask or with fewer KV heads than shards"
    if context.module_context.lowering_parameters.for_export:
        _warn(call, f"{shared}, may gather its inputs onto every device when exported")
        return None
    if (
        jax.config.values["jax_enable_compilation_cache"]
        and jax.config.values["jax_compilation_cache_dir"]
        and not jax.config.values["jax_remove_custom_partitioning_ptr_from_cache_key"]
    ):
        _warn(
            call,
            f"{shared}, misses the persistent compilation cache unless "
            "jax_remove_custom_partitioning_ptr_from_cache_key is set",
        )
    divided = _by_callback(call, plan, kernel, free)
    return custom_call.emit_jax(meshes.with_devices(context), divided, call.operands, values)[1]
