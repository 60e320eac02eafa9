"""Meshes, as types show them while a call is traced, and as a program does when it is lowered."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")
Split = list[tuple[Any, ...]]  # for each axis of an array, the mesh axes over it, major first


def no_mesh() -> contextlib.AbstractContextManager:
    """Traces with plain types, which leaves sharding to XLA."""
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def in_mesh_of(arrays: Any) -> contextlib.AbstractContextManager:
    """With no mesh set, the zeros of JAX's own derivatives would lose their Explicit sharding."""
    mesh, ambient = mesh_of(jax.tree.map(jax.typeof, arrays)), jax.sharding.get_abstract_mesh()
    return jax.sharding.use_abstract_mesh(mesh if ambient.empty and mesh.explicit_axes else ambient)


def bare(aval: Any) -> ShapedArray:
    return ShapedArray(aval.shape, aval.dtype)


def mesh_of(types: Any) -> Any:
    """The mesh that some type in a pytree names, or an empty one."""
    return max((x.sharding.mesh for x in jax.tree.leaves(types)), key=lambda mesh: not mesh.empty)


def explicit_split(aval: Any) -> Split:
    """The split that an array's type records."""
    if aval.sharding.spec.reduced or aval.sharding.spec.unreduced:
        raise ValueError(
            f"jax_gqa takes no array with reduced or unreduced mesh axes; got {aval}. "
            "Give it a PartitionSpec without them first, with jax.sharding.reshard"
        )
    spec = (*aval.sharding.spec, *[None] * aval.ndim)[: aval.ndim]
    return [() if x is None else x if isinstance(x, tuple) else (x,) for x in spec]


def split_of(array: jax.Array) -> Split:
    return explicit_split(jax.typeof(array))


def shards(mesh: Any, names: Sequence[Any]) -> int:
    return math.prod(mesh.shape[name] for name in names)


class Axes(NamedTuple):
    """The mesh axes over one axis of an array, major first."""

    mesh: AbstractMesh
    names: tuple[Any, ...]

    @property
    def shards(self) -> int:
        return shards(self.mesh, self.names)


def sharding_of(mesh: Any, split: Sequence[tuple[Any, ...]]) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*(names or None for names in split)))


def resharded(array: jax.Array, mesh: Any, split: Sequence[tuple[Any, ...]]) -> jax.Array:
    """`split` may leave out the last axes, which are then whole."""
    whole = [*split, *[()] * (array.ndim - len(split))]
    if split_of(array) == whole:
        return array
    return jax.sharding.reshard(array, sharding_of(mesh, whole))


def replicated(array: Any) -> jax.Array:
    array = jnp.asarray(array)
    return resharded(array, jax.typeof(array).sharding.mesh, [])


def resharded_to_broadcast(array: jax.Array, mesh: Any, split: Sequence[Any]) -> jax.Array:
    """An axis of size 1 stands for all, and stays whole."""
    sizes = zip(split, array.shape, strict=False)
    return resharded(array, mesh, [() if size == 1 else names for names, size in sizes])


def typed_like(aval: Any, shape: tuple[int, ...], dtype: Any, axes: int) -> Any:
    """With the varying axes of `aval`, and the split of so many of its first axes."""
    split = explicit_split(aval)[:axes]
    split = [x if shape[i] == aval.shape[i] else () for i, x in enumerate(split)]
    return aval.update(shape=shape, dtype=dtype, sharding=sharding_of(aval.sharding.mesh, split))


def common_split(arrays: Iterable[tuple[Sequence[Any], Any]]) -> dict[Any, tuple[Any, ...]]:
    """By label, for (labels of axes, type): the first split found. A mesh axis serves once."""
    split: dict[Any, tuple[Any, ...]] = {}
    for labels, aval in arrays:
        for label, names in zip(labels, explicit_split(aval), strict=True):
            if label is not None and names and set(names).isdisjoint(sum(split.values(), ())):
                split.setdefault(label, names)
    return split


def split_like(array: jax.Array, other: jax.Array, axes: int | None = None) -> jax.Array:
    """With the Explicit split of `other`, or of only so many of its leading axes."""
    mesh = mesh_of([jax.typeof(other), jax.typeof(array)])
    return resharded(array, mesh, split_of(other)[:axes])


def shard_mapped(function: Callable[[Any], Any], mesh: Any, in_specs: Any, out_specs: Any) -> Any:
    """Over the mesh's Explicit axes, or over all if it has none."""
    specs = {"in_specs": (in_specs,), "out_specs": out_specs, "axis_names": set(mesh.explicit_axes)}

    def mapped(arrays: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            if mesh.are_all_axes_explicit:
                shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), in_specs)
                arrays = jax.sharding.reshard(arrays, shardings)
            return jax.shard_map(function, mesh=mesh, check_vma=False, **specs)(arrays)

    return mapped


def on_the_mesh(array: jax.Array) -> jax.Array:
    """vmap cannot shard a new axis of an array whose type names no mesh, such as one from NumPy."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes and jax.typeof(array).sharding.mesh.empty:
        return array * jnp.ones((), array.dtype)  # under vmap, JAX cannot transpose a `reshard`
    return array


def varying(array: Any) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying


def vary_as(array: jax.Array, sources: Any) -> jax.Array:
    """Inside shard_map, makes it vary over all the mesh axes that any leaf of `sources` does.

    The cast's transpose sums the gradient of an operand that the devices share.
    """
    missing = frozenset().union(*map(varying, jax.tree.leaves(sources))) - varying(array)
    return lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array


def vary_alike(arrays: Tree) -> Tree:
    return jax.tree.map(lambda array: vary_as(array, arrays), arrays)


def _lower_one_way(_: mlir.LoweringRuleContext, value: ir.Value, direction: int) -> list[ir.Value]:
    if not jax.config.values["jax_use_shardy_partitioner"]:
        return [value]
    allowed = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), direction)
    return [sdy.PropagationBarrierOp(value, allowed).result]


_FORWARD, _BACKWARD = 1, 2  # sdy.PropagationDirection
_one_way = Primitive("jax_gqa_one_way")
_one_way.def_abstract_eval(lambda array, direction: array)
mlir.register_lowering(_one_way, _lower_one_way)


def forward_only(array: jax.Array) -> jax.Array:
    """An identity for lowering rules. The array's sharding reaches its users; theirs stops here."""
    return _one_way.bind(array, direction=_FORWARD)


def backward_only(array: jax.Array) -> jax.Array:
    """The reverse: the array's sharding does not reach its users."""
    return _one_way.bind(array, direction=_BACKWARD)


_off_the_mesh = Primitive("jax_gqa_off_the_mesh")
_off_the_mesh.def_abstract_eval(bare)
mlir.register_lowering(_off_the_mesh, lambda _, value: [value])


def constrained(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """For lowering rules. Its type names no mesh, which could differ from that of a user's code."""
    return _off_the_mesh.bind(lax.with_sharding_constraint(array, sharding))


def prime_factors(number: int) -> list[int]:
    smallest = next((n for n in range(2, number + 1) if number % n == 0), None)
    return [] if smallest is None else [smallest, *prime_factors(number // smallest)]


@dataclasses.dataclass(frozen=True)
class FreeAxes:
    """The axes of the program's mesh that no enclosing shard_map has made manual."""

    mesh: AbstractMesh
    names: tuple[Any, ...]

    @classmethod
    def of(cls, context: mlir.LoweringRuleContext) -> "FreeAxes":
        axes: Any = context.module_context.axis_context
        if hasattr(axes, "manual_axes"):
            mesh = AbstractMesh(axes.mesh.axis_sizes, axes.mesh.axis_names)
            return cls(mesh, tuple(x for x in mesh.axis_names if x not in axes.manual_axes))
        known = mesh_of(context.avals_in)
        is_known = not known.empty and known.size == axes.num_devices
        return cls._unnamed(known.axis_sizes if is_known else prime_factors(axes.num_devices))

    @classmethod
    def while_tracing(cls, *arrays: jax.Array) -> "FreeAxes":
        """A guess. Where no mesh is in sight, it may have all devices and any shape."""
        mesh = jax.sharding.get_abstract_mesh()
        mesh = mesh_of([*map(jax.typeof, arrays)]) if mesh.empty else mesh
        if mesh.empty:
            return cls._unnamed(prime_factors(jax.device_count()))
        return cls(mesh, mesh.auto_axes)

    @property
    def is_partly_manual(self) -> bool:
        return self.devices < self.mesh.size

    @classmethod
    def _unnamed(cls, sizes: Sequence[int]) -> "FreeAxes":
        names = tuple(f"free{index}" for index in range(len(sizes)))
        return cls(AbstractMesh(tuple(sizes), names), names)

    @property
    def devices(self) -> int:
        return shards(self.mesh, self.names)

    def shard_counts(self) -> set[int]:
        """Into how many shards some of these axes together can cut an axis of an array."""
        counts = {1}
        for name in self.names:
            counts |= {count * self.mesh.shape[name] for count in counts}
        return counts
