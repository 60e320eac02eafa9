"""Shards a kernel call over the query's batch and head axes [..., K, G], as it is lowered.

| The mesh's free axes | The call                                       | Sharded by              |
|----------------------|------------------------------------------------|-------------------------|
| are all Explicit     | any                                            | `shard_map`             |
| otherwise            | every array has all the axes that may be split | XLA's batch partitioner |
| all split the batch  | an array is shared along such an axis          | `shard_map`             |
| otherwise            | an array is shared along such an axis          | `custom_partitioning`   |

The batch partitioner needs no wrapper (see _core/ffi.py), but would cut a shared array as if it had
the full size. The two wrappers run the call on each device's shard, and then sum each result over
the devices that share it. k and v are shared wherever shards can cut a group. An array of linear
size, such as a mask of one row, is broadcast if that avoids a wrapper.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_gqa._attention import grouping
from jax_gqa._attention.spec import Inputs
from jax_gqa._core import auto_mesh, compat, meshes
from jax_gqa._core.arguments import wide_dtype
from jax_gqa._core.op import Context

Arrays = Mapping[str, Any]
Kernel = Callable[[Arrays], Arrays]
Names = tuple[Any, ...]

_HEAD_TABLES = ("kv_head", "split_hint")  # [1, ..., K, G]; only the callback has them


@dataclasses.dataclass(frozen=True)
class Partition:
    """The ways to shard one call. Of its operands and results, only the shapes count."""

    operands: Inputs
    results: Any
    kernel: Kernel  # makes the same call on one device's shards

    @property
    def _heads(self) -> tuple[int, ...]:
        return self.operands.query.shape[:-2]

    def _own_axes(self, name: str) -> list[int]:
        """The axes of [..., K, G] that an array has in full. It is shared along the others."""
        if name in _HEAD_TABLES:
            shape, has_group = (*[1] * (len(self._heads) - 2), *self._heads[-2:]), True
        else:
            side = self.results if name in self.results.named() else self.operands
            shape, has_group = side.named()[name].shape, side.fields()[name].axes[:1] == ("G",)
        return [i for i in range(len(self._heads) - 1 + has_group) if shape[i] == self._heads[i]]

    def _splits(self, name: str, split: meshes.Split, kv_split: Names) -> meshes.Split:
        """The mesh axes over an array's [..., K, G], given those of the query's, and of k's K."""
        own = self._own_axes(name)
        splits = [names if axis in own else () for axis, names in enumerate(split)]
        return [*splits[:-2], kv_split, ()] if name in grouping.PER_KV_HEAD else splits

    def _on_shards(
        self, kernel: Kernel, names: Iterable[str], split: meshes.Split, kv_split: Names, psum: Any
    ) -> tuple[Kernel, dict[str, PartitionSpec], dict[str, PartitionSpec]]:
        """What each device runs, and the specs of the operands `names` and of the results."""

        def spec(name: str) -> PartitionSpec:
            splits = self._splits(name, split, kv_split)
            return PartitionSpec(*(x or None for x in (splits if splits[-1] else splits[:-1])))

        def summed(name: str, result: jax.Array) -> jax.Array:
            own = sum(self._splits(name, split, kv_split), ())
            sharers = tuple(x for x in sum(split, ()) if x not in own)
            return psum(result, sharers) if sharers else result

        return (
            lambda shards: {name: summed(name, x) for name, x in kernel(shards).items()},
            {name: spec(name) for name in names},
            {name: spec(name) for name in self.results.named()},
        )

    def by_shard_map(self, mesh: AbstractMesh, split: meshes.Split) -> Kernel:
        names = self.operands.named()
        local, in_specs, out_specs = self._on_shards(self.kernel, names, split, split[-2], lax.psum)
        return meshes.shard_mapped(local, mesh, in_specs, out_specs)

    def _may_cut_a_group(self, free: meshes.FreeAxes) -> bool:
        """Whether the mesh allows shards that divide the query heads but not the KV heads."""
        heads, kv_heads = math.prod(self._heads[-2:]), self.operands.key.shape[-3]
        return any(heads % n == 0 and kv_heads % n != 0 for n in free.shard_counts())

    def _is_small(self, name: str) -> bool:
        """Whether it is an operand that costs little memory if each KV head gets a copy."""
        if (array := self.operands.named().get(name)) is None:
            return False
        entries = math.prod(array.shape[self.operands.query.ndim - 2 :])
        return (
            name == "tiles"
            or entries <= self.operands.query.shape[-2] + self.operands.key.shape[-2]
        )

    def _unshared(self, array: jax.Array) -> jax.Array:
        leading = self.operands.query.shape[:-3]
        return jnp.broadcast_to(array, (*leading, *array.shape[len(leading) :]))

    def on_auto_mesh(
        self,
        context: Context,
        direct: Kernel,
        warn: Callable[[str], None],
        tag: object,
        chunk_axes: meshes.Axes | None,
    ) -> Kernel:
        """`direct` lowers a call with no wrapper, after grouping its heads if it is ungrouped.

        `tag` stands for what the kernel lowers to. `chunk_axes` are over the last batch axis.
        """
        free, arrays = context.free, self.operands.named()
        query, every = self.operands.query, arrays | self.results.named()
        leading = set(range(query.ndim - 3))
        shared = [name for name in every if not leading <= set(self._own_axes(name))]
        is_symbolic = jax.export.is_symbolic_dim(sum(math.prod(x.shape) for x in arrays.values()))
        known: meshes.Split = [()] * (query.ndim - 2)
        others = free
        if not is_symbolic and (shared or self._may_cut_a_group(free)):
            counts = math.prod(self._heads[-2:]), self.operands.key.shape[-3]
            weights = [shape for n in counts for shape in ([n], [n, query.shape[-1]])]
            known[:-2], others = auto_mesh.batch_split(
                context.rule, query.shape[:-4], weights, chunk_axes
            )
        cuts = self._may_cut_a_group(others)
        if grouping.is_ungrouped(self.operands) and (is_symbolic or context.for_export or not cuts):
            return direct
        if is_symbolic:
            warn("symbolic shapes, gathers its inputs onto every device")
        if is_symbolic or not (shared or cuts):
            return direct
        if others.devices == 1:
            return self.by_shard_map(others.mesh, known)
        if not cuts and all(map(self._is_small, shared)):
            return lambda given: direct({**given, **{x: self._unshared(given[x]) for x in shared}})
        cause = "a shared bias or mask or with fewer KV heads than shards"
        if context.for_export:
            warn(f"{cause}, may gather its inputs onto every device when exported")
            return direct
        if free.is_partly_manual and not jax.config.values["jax_use_shardy_partitioner"]:
            warn(f"{cause}, may gather its inputs inside a shard_map while Shardy is off")
            return direct  # GSPMD aborts on a callback there
        if auto_mesh.callbacks_miss_the_cache():
            option = "jax_remove_custom_partitioning_ptr_from_cache_key"
            warn(f"{cause}, misses the persistent compilation cache unless {option} is set")
        return functools.partial(self._by_callback, free, tag)

    def _sharding_rule(self, operands: Arrays) -> dict[str, Any]:
        """Each axis that cannot be split, or has size 1 and stands for all, is its own factor."""
        whole: list[str] = []

        def factors(name: str, rank: int) -> str:
            own = {axis: f"axis_{axis}" for axis in self._own_axes(name)}
            if "kv_head" in operands and name in grouping.PER_KV_HEAD:
                own[rank - 3] = "kv_heads"
            whole.extend(f"{name}_{axis}" for axis in range(rank) if axis not in own)
            return " ".join(own.get(axis, f"{name}_{axis}") for axis in range(rank))

        sides = (operands, self.results.named())
        rule = " -> ".join(", ".join(factors(n, x.ndim) for n, x in s.items()) for s in sides)
        return {"sharding_rule": f"places, {rule}", "need_replication_factors": tuple(whole)}

    def _chosen_split(self, operands: Arrays, free: meshes.FreeAxes) -> tuple[Any, Any, Names]:
        """(the grid, the query's split, that of k's heads), from the shardings that XLA chose."""
        grid = auto_mesh.Grid.of(operands["query"], self._heads, free)
        if "kv_head" not in operands:
            return grid, grid.split, grid.split[-2]
        by_key = auto_mesh.Grid.of(operands["key"], self.operands.key.shape[:-2], free)
        *batch, held = by_key.split
        is_ungrouped = grouping.is_ungrouped(self.operands)
        if held and not any(grid.split[-2:]) and by_key.shards > grid.shards:
            return by_key, [*batch, (), held] if is_ungrouped else [*batch, held, ()], held
        # KV heads follow the major axes of the query heads, but are split no further than before.
        names = grid.split[-1 if is_ungrouped else -2]
        while meshes.shards(by_key.mesh, held) % meshes.shards(grid.mesh, names) != 0:
            names = names[:-1]
        return grid, grid.split, names

    def _by_callback(self, free: meshes.FreeAxes, tag: object, arrays: Arrays) -> Arrays:
        """XLA runs the callback once it has chosen the shardings."""
        kernel, kv_heads, results = self.kernel, arrays["key"].shape[-3], self.results.named()
        if kv_heads > 1 and self._may_cut_a_group(free):
            arrays = {**arrays, **_head_tables(arrays["query"], arrays["key"])}
            group = math.prod(self._heads[-2:]) // kv_heads
            kernel = functools.partial(_on_held_kv_heads, kernel, group)
        names = list(arrays)
        x64 = jax.config.values["jax_enable_x64"]  # XLA's thread lacks this one's settings

        def flat(function: Kernel, leaves: Sequence[jax.Array]) -> list[jax.Array]:
            with meshes.no_mesh(), jax.enable_x64(x64):
                return [*map(function(dict(zip(names, leaves, strict=True))).__getitem__, results)]

        def partition(_mesh: Any, operands: Sequence[Any], _results: Any) -> tuple[Any, ...]:
            named = dict(zip(names, operands[1:], strict=True))
            grid, split, kv_split = self._chosen_split(named, free)
            with_psum = functools.partial(self._on_shards, kernel, names, split, kv_split)

            def local(place: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
                return flat(with_psum(functools.partial(grid.psum, place))[0], leaves)

            _, *specs = with_psum(None)
            given, out = ([NamedSharding(grid.mesh, x) for x in side.values()] for side in specs)
            of_places = NamedSharding(grid.mesh, PartitionSpec(grid.mesh.axis_names))
            return free.mesh, local, out, (of_places, *given)

        wrapped = custom_partitioning(lambda _, *leaves: flat(kernel, leaves))
        wrapped.def_partition(
            partition,
            infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
            decode_shardings=False,
            **self._sharding_rule(arrays),
        )
        # The compilation cache's key cannot see into the callback.
        digest = hashlib.sha256(repr((names, tag)).encode()).hexdigest()

        def tagged(*leaves: jax.Array) -> list[jax.Array]:
            with set_xla_metadata(jax_gqa_call=f"sha256:{digest}"):
                return wrapped(jnp.arange(free.devices, dtype=jnp.int32), *leaves)

        emitted = compat.with_devices(tagged, [*arrays.values()], [*results.values()])
        return dict(zip(results, emitted, strict=True))


def _head_tables(query: jax.Array, key: jax.Array) -> Arrays:
    """The KV head that each query head reads, and a hint that no device reads or computes.

    The hint passes a split of the KV heads on to the query heads, but none the other way.
    """
    heads, kv_heads = query.shape[-4:-2], key.shape[-3]
    like_key = key.max(axis=(*range(key.ndim - 3), -2, -1)).astype(jnp.int32)
    tables = jnp.arange(kv_heads, dtype=jnp.int32), meshes.forward_only(like_key)
    return {
        name: table.repeat(math.prod(heads) // kv_heads).reshape(*[1] * (query.ndim - 4), *heads)
        for name, table in zip(_HEAD_TABLES, tables, strict=True)
    }


def _on_held_kv_heads(kernel: Kernel, group: int, shards: Arrays) -> Arrays:
    """Runs one device's query heads on the KV heads that they read. `group` is N / K.

    k and v keep the split that the caller gave them, and devices that hold the same heads sum their
    gradients. If k and v took on the query's split, XLA would have to gather the gradients back.
    """
    arrays = {name: array for name, array in shards.items() if name not in _HEAD_TABLES}
    kv_head = shards["kv_head"]
    held = arrays["key"].shape[-3]
    if kv_head.shape[-2] == held or kv_head.size == held * group:
        return kernel(arrays)
    chosen = kv_head.ravel()[:: math.gcd(group, kv_head.shape[-1])] % held
    for name in filter(arrays.__contains__, grouping.PER_KV_HEAD):
        arrays[name] = jnp.take(arrays[name], chosen, axis=-3, mode="clip")

    def summed(copies: jax.Array) -> jax.Array:
        wide = wide_dtype(copies.dtype)
        total = jnp.zeros((*copies.shape[:-3], held, *copies.shape[-2:]), wide)
        # One copy at a time, because a scatter adds in no fixed order on a GPU.
        for index in range(chosen.size):
            copy = copies[..., index, :, :].astype(wide)
            copy += lax.dynamic_index_in_dim(total, chosen[index], total.ndim - 3, False)
            total = lax.dynamic_update_index_in_dim(total, copy, chosen[index], total.ndim - 3)
        return total.astype(copies.dtype)

    results = kernel(arrays)
    return {name: summed(x) if name in grouping.PER_KV_HEAD else x for name, x in results.items()}
