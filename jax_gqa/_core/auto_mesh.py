"""How XLA shards a call on an Auto mesh: as far as the program shows, and once it has chosen."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

from jax_gqa._core import compat
from jax_gqa._core.meshes import Axes, FreeAxes, Split, mesh_of, prime_factors, shards


def _stated_shardings(operation: Any, by_shard: bool) -> Iterator[tuple[ir.Type, ir.Attribute]]:
    """Those in what has been lowered so far. With `by_shard`, also those inside a shard_map."""
    if operation.name == "sdy.sharding_constraint":
        yield operation.results[0].type, operation.attributes["sharding"]
    elif operation.name == "func.func" and "arg_attrs" in operation.attributes:
        types = ir.FunctionType(ir.TypeAttr(operation.attributes["function_type"]).value).inputs
        for array, attributes in zip(types, operation.attributes["arg_attrs"], strict=True):
            if "sdy.sharding" in attributes:
                yield array, attributes["sdy.sharding"]
    if by_shard or operation.name != "sdy.manual_computation":
        for block in (block for region in operation.regions for block in region):
            for inner in block:
                yield from _stated_shardings(inner.operation, by_shard)


class _Stated(NamedTuple):
    """An array of the program whose sharding is given."""

    shape: list[int]
    is_integer: bool
    mesh: AbstractMesh
    split: Split


def _manual_axes(context: mlir.LoweringRuleContext) -> frozenset[Any]:
    return getattr(context.module_context.axis_context, "manual_axes", frozenset())


def _stated(context: mlir.LoweringRuleContext) -> list[_Stated]:
    """Those with a NamedSharding. Inside a shard_map, a shard's part of each."""
    found, manual = [], _manual_axes(context)
    for array, attribute in (
        x for op in compat.lowered_so_far(context) for x in _stated_shardings(op, bool(manual))
    ):
        sharding = sdy.TensorShardingAttr(attribute)
        is_imported = isinstance(sharding.mesh_or_ref, ir.FlatSymbolRefAttr)  # from an export
        if is_imported or not isinstance(array, ir.RankedTensorType):
            continue
        mesh = sdy.MeshAttr(sharding.mesh_or_ref)
        sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, mesh.axes)}
        if sizes and not mesh.device_ids:
            split = [
                tuple(x.name for x in map(sdy.AxisRefAttr, axis.axes) if sizes[x.name] > 1)
                for axis in map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
            ]
            named = AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))
            is_integer = isinstance(array.element_type, ir.IntegerType)
            parts = (shards(named, [x for x in names if x in manual]) for names in split)
            shape = [size // count for size, count in zip(array.shape, parts, strict=True)]
            free = [tuple(x for x in names if x not in manual) for names in split]
            found.append(_Stated(shape, is_integer, named, free))
    return found


def _agreed(arrays: Iterable[_Stated], axis: int) -> Axes | None:
    """The split of that axis, if all that split it do so alike."""
    found = {Axes(x.mesh, x.split[axis]) for x in arrays if x.split[axis]}
    return found.pop() if len(found) == 1 else None


def batch_split(
    context: mlir.LoweringRuleContext,
    batch: tuple[int, ...],
    weights: list[list[int]],
    last: Axes | None,
) -> tuple[Split, FreeAxes]:
    """(the mesh axes over each batch axis, the others). Those over the `last` may be known.

    No type says so, but the program's sharded arrays that lead with the batch do, if they agree.
    Those whose shapes start as one of `weights` do not count. Knowing it spares a call the
    callback, whose address changes the program's key in JAX's persistent cache. A wrong answer
    would cost communication, and change no result.
    """
    split: Split = [()] * len(batch)
    if _manual_axes(context):
        return split, FreeAxes.of(context)
    stated = _stated(context) if len(batch) > bool(last) else []
    first = _agreed(
        (x for x in stated if x.shape[:1] == [batch[0]] and x.shape[:2] not in weights), 0
    )
    mesh = None
    if last and not last.mesh.explicit_axes:
        mesh, split[-1] = last
    if first and batch[0] % first.shards == 0 and mesh in (None, first.mesh):
        mesh, split[0] = first.mesh, tuple(x for x in first.names if x not in split[-1])
    if mesh is None:
        return split, FreeAxes.of(context)
    return split, FreeAxes(mesh, tuple(x for x in mesh.axis_names if x not in sum(split, ())))


def sequence_split(
    context: mlir.LoweringRuleContext, rows: tuple[int, ...], heads: tuple[int, int], head_dim: int
) -> Axes | None:
    """The Auto axes over a query's sequence. `rows` is [..., T], and `heads` is (N, K).

    The surest of the program's arrays that start with `rows` decides: those of the query's shape,
    then integers such as token ids, then other activations. Axes that also split the batch or the
    heads, as in tensor parallelism with a sharded residual stream, do not count.
    """
    if rows[-1] == 1 or FreeAxes.of(context).devices == 1:
        return None
    stated, axis = _stated(context), len(rows) - 1
    tokens = [x for x in stated if x.shape[: len(rows)] == [*rows]]
    queries = [x for x in tokens if x.shape[len(rows) :] == [heads[0], head_dim]]
    taken = {name for x in queries for name in x.split[-2]}
    taken |= {*mesh_of(context.avals_in).explicit_axes}  # whose splits the query's type has shown
    taken |= {name for x in tokens for name in sum(x.split[:axis], ())}
    if any(any(x.split) for x in queries):
        found = _agreed(queries, axis)
    elif (found := _agreed((x for x in tokens if x.is_integer), axis)) is None:
        found, sizes = _agreed(tokens, axis), {*heads, *(n * head_dim for n in heads)}
        axes = (
            pair for x in stated if x not in tokens for pair in zip(x.shape, x.split, strict=True)
        )
        taken |= {name for size, names in axes if size in sizes for name in names}
    return found if found and taken.isdisjoint(found.names) else None


def callbacks_miss_the_cache() -> bool:
    """Whether a `custom_partitioning` would cost a program its persistent compilation cache."""
    return bool(
        jax.config.values["jax_enable_compilation_cache"]
        and jax.config.values["jax_compilation_cache_dir"]
        and not jax.config.values["jax_remove_custom_partitioning_ptr_from_cache_key"]
    )


def _prime_steps(tiles: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """The devices as a grid: each axis's size and how a step on it moves the tile, major first."""
    if len(tiles) == 1:
        return []
    step = tiles[1] - tiles[0]
    for size in prime_factors(len(tiles)):
        lines = tiles.reshape(-1, size, tiles.shape[-1])
        if (np.diff(lines, axis=1) == step).all() and np.count_nonzero(step) <= 1:
            return [*_prime_steps(lines[:, 0]), (size, step)]
    return [(len(tiles), np.zeros_like(step))]  # no mesh gives this order, so leave it whole


@dataclasses.dataclass(frozen=True)
class Grid:
    """The free devices as a mesh with axes of prime size.

    XLA may give parts of one mesh axis to different axes of an array, which no PartitionSpec on the
    program's own mesh can say.
    """

    mesh: AbstractMesh
    split: Split
    free: FreeAxes

    @classmethod
    def of(cls, array: jax.ShapeDtypeStruct, leading: tuple[int, ...], free: FreeAxes) -> "Grid":
        """Keeps as much of the sharding of `array` as cuts its `leading` axes evenly."""
        steps = _prime_steps(compat.tile_of_each_device(array, free.devices))
        names = tuple(f"grid{index}" for index in range(len(steps)))
        split: Split = []
        for axis, length in enumerate(leading):
            cuts = [
                (step[axis], size, name) for name, (size, step) in zip(names, steps, strict=True)
            ]
            kept, count = [], 1
            for stride, size, name in sorted(cuts, reverse=True):
                count *= size
                if stride > 0 and length % count == 0:
                    kept.append(name)
            split.append(tuple(kept))
        return cls(AbstractMesh(tuple(size for size, _ in steps), names), split, free)

    @property
    def shards(self) -> int:
        return shards(self.mesh, sum(self.split, ()))

    def psum(self, place: jax.Array, array: jax.Array, names: tuple[str, ...]) -> jax.Array:
        """Sums over these axes of the grid, in a function whose axes are those of `free.mesh`.

        `place` [1] is this device's in the grid. Inside a shard_map XLA renumbers the devices for
        the callback, but not for its collectives. So there all devices sum a slot for each group.
        """
        summed = [self.mesh.axis_names.index(name) for name in names]
        positions = np.arange(self.mesh.size).reshape(self.mesh.axis_sizes)
        groups = np.moveaxis(positions, summed, range(-len(summed), 0))
        members = groups.reshape(-1, shards(self.mesh, names))
        if not self.free.is_partly_manual:
            return lax.psum(array, self.free.names, axis_index_groups=members.tolist())
        own = lax.argmax((members.astype(np.int32) == place[0]).any(axis=1), 0, np.int32)
        slots = lax.full((len(members), *array.shape), 0, array.dtype).at[own].set(array)
        return lax.psum(slots, self.free.names)[own]
