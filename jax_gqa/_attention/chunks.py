"""Queries that are sharded along the sequence, under plain `jit`.

The queries are cut into one chunk for each shard, and the chunks become one more batch axis, C,
just before K. Each has its own bounds and dropout origin, and all of k and v. So whatever shards a
batch shards the sequence. An Explicit mesh shows the split at trace time, and an Auto mesh only in
lowering.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_gqa._attention import dropout, mask, tiles
from jax_gqa._attention.spec import Inputs, Options, Spec
from jax_gqa._codegen.aux_arrays import Kind
from jax_gqa._core import meshes
from jax_gqa._core.arguments import wide_dtype
from jax_gqa._core.meshes import Axes
from jax_gqa._core.operands import Operands

In = TypeVar("In", bound=Inputs)
Out = TypeVar("Out", bound=Operands)


def shifted(options: Options, rows: Array, columns: Array, queries: int, keys: int) -> Any:
    """By field, the tables [..., C, K, ...] of chunks of so many queries and keys.

    Their first are at `rows` and `columns`, both [C], in the sequence that `options` describe.
    """
    ahead, zero = rows - columns, jnp.zeros_like(rows)

    def like(table: Array, values: Any) -> Array:
        """With the table's type and rank, since the caller may have turned promotions off."""
        return lax.broadcast_to_rank(jnp.asarray(values, table.dtype), table.ndim)

    steps = jnp.stack((-rows, -columns, ahead, ahead), axis=-1)[:, None]
    limits = np.array([[0, 0, -queries, -queries], [queries, keys, keys, keys]])
    bounds, stream, offset = options.bounds, options.stream, options.query_offset
    moved = {"bounds": jnp.clip(bounds + like(bounds, steps), *(like(bounds, x) for x in limits))}
    if stream is not None:
        origin = jnp.stack((*[zero] * 4, rows // dropout.TILE, columns // dropout.TILE), axis=-1)
        moved["stream"] = stream + like(stream, origin[:, None, None])
    if offset is not None:
        moved["query_offset"] = offset + like(offset, ahead[:, None])
    return moved


def obstacle(options: Options, queries: int, over: Axes) -> str | None:
    """The warning, if the queries cannot be cut."""
    multiple = over.shards * (1 if options.stream is None else dropout.TILE)
    if queries % multiple == 0:
        return None
    return (
        f"gathers its {queries} queries from {over.shards} shards, which then all do all the work. "
        f"Pad the sequence to a multiple of {multiple}, and pass its lengths"
    )


@dataclasses.dataclass(frozen=True)
class _Chunks:
    over: Axes
    axis: int  # of C
    queries: int  # in all
    spec: Spec

    def _token_axis(self, side: Operands, name: str, array: Array) -> int | None:
        """Counted from the end, if the array has an entry for each query."""
        axes = side.fields()[name].axes
        if "T" in axes:
            axis = axes.index("T") - len(axes)
            return axis if array.shape[axis] > 1 else None
        return -1 if self._kind(name) == Kind.ROW else None

    def _kind(self, name: str) -> Kind | None:
        return self.spec.aux_kinds.get(name.replace("_grad", "").replace("_tangent", ""))

    def _sharded(self, array: Array) -> Array:
        """From [..., C or 1, ...]."""
        mesh, names = self.over
        shape = (*array.shape[: self.axis], self.over.shards, *array.shape[self.axis + 1 :])
        if not mesh.explicit_axes:
            spec: list[Any] = [jax.P.UNCONSTRAINED] * array.ndim
            spec[self.axis] = names
            sharding = jax.NamedSharding(mesh, jax.P(*spec))
            return meshes.constrained(jnp.broadcast_to(array, shape), sharding)
        split = meshes.split_of(array)
        split[self.axis] = names
        if shape == array.shape:
            return meshes.resharded(array, mesh, split)
        return jnp.broadcast_to(array, shape, out_sharding=meshes.sharding_of(mesh, split))

    def _diagonals(self, array: Array) -> Array:
        rows = self.queries // self.over.shards
        length = array.shape[-1] - self.queries + rows
        starts = range(self.queries - rows, -1, -rows)
        return jnp.stack([array[..., start : start + length] for start in starts], self.axis)

    def cut(self, side: Operands, name: str, array: Array) -> Array:
        if (axis := self._token_axis(side, name, array)) is not None:
            axis += array.ndim
            chunk = self.queries // self.over.shards
            shape = (*array.shape[:axis], self.over.shards, chunk, *array.shape[axis + 1 :])
            split = meshes.split_of(array)
            split.insert(axis + 1, ())
            sharding = meshes.sharding_of(self.over.mesh, split) if any(split) else None
            chunks = array.reshape(shape, out_sharding=sharding)
            return self._sharded(jnp.moveaxis(chunks, axis, self.axis))
        if self._kind(name) == Kind.DIAGONAL:
            return self._sharded(self._diagonals(array))
        shared = jnp.expand_dims(array, self.axis)
        if side.fields()[name].broadcast:
            return shared
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return self._sharded(shared)
        # The casts cancel. Those of the transpose make the chunks' gradients add up in float32.
        return self._sharded(shared.astype(wide_dtype(array.dtype))).astype(array.dtype)

    def joined(self, side: Operands, name: str, array: Array) -> Array:
        """A result. One that has no entry for each query is a sum over the chunks."""
        axes, is_summed = side.fields()[name].axes, name == "score_grad"
        if self._kind(name) == Kind.DIAGONAL:
            length = array.shape[-1] + self.queries - self.queries // self.over.shards
            shape = (*array.shape[: self.axis], *array.shape[self.axis + 1 : -1], length)
            whole = jax.ShapeDtypeStruct(shape, array.dtype)
            return jax.linear_transpose(self._diagonals, whole)(array)[0]
        if self._kind(name) == Kind.ROW:
            axis = array.ndim - 2
        elif "T" in axes and not (is_summed and -2 in self.spec.summed_axes):
            axis = array.ndim - 1 + axes.index("T") - len(axes)
        else:
            return array.sum(self.axis, wide_dtype(array.dtype)).astype(array.dtype)
        chunks = jnp.moveaxis(array, self.axis, axis)
        split = meshes.split_of(chunks)
        del split[axis + 1]
        shape = (*chunks.shape[:axis], self.queries, *chunks.shape[axis + 2 :])
        sharding = meshes.sharding_of(self.over.mesh, split) if any(split) else None
        return chunks.reshape(shape, out_sharding=sharding)


def run(function: Callable[[In, Spec], Out], operands: In, spec: Spec, over: Axes) -> Out:
    """function(operands, spec), as a call on the chunks."""
    queries, keys = operands.query.shape[-2], operands.key.shape[-2]
    chunks, rows = _Chunks(over, operands.query.ndim - 4, queries, spec), queries // over.shards
    kept = operands.replace(tiles=None, **dict.fromkeys(mask.BOUND_TERMS))
    cut = kept.map(lambda name, x: chunks.cut(kept, name, x))
    firsts = jnp.arange(0, queries, rows, dtype=np.int32)
    cut = cut.replace(**shifted(cut, firsts, jnp.zeros_like(firsts), rows, keys))
    if operands.tiles is not None:  # found again, so that each device finds only its own
        cut = cut.replace(tiles=tiles.for_kernels(cut, spec, rows, keys))
    summed = tuple(axis - (axis < -4) for axis in spec.summed_axes)
    results = function(cut, spec.replace(bound_rules=(), summed_axes=summed, chunk_axes=over))
    return results.map(lambda name, x: chunks.joined(results, name, x))
