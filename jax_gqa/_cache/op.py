"""A step of a cache as one op: its place on a mesh, vmap, and the order of its reads and writes."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import batching
from jax.sharding import PartitionSpec

from jax_gqa._cache import checks, native, plain, stages
from jax_gqa._cache.spec import (
    FIELDS,
    STORED,
    Request,
    Results,
    Step,
    StepSpec,
    Stored,
    may_be_shared,
)
from jax_gqa._cache.storage import Index
from jax_gqa._core import meshes
from jax_gqa._core.arguments import wide_dtype
from jax_gqa._core.errors import ShardingWarning
from jax_gqa._core.op import Context, Dims, Op

AnyRequest = TypeVar("AnyRequest", bound=Request)

_MAY_GATHER = (
    "is under vmap on an Auto mesh, where XLA gathers a KVCache that is split over its own batch "
    "axis. An Explicit mesh, a shard_map or one cache with all the sequences has no such limit"
)


def _split(name: str, step: Request) -> meshes.Split:
    """On an Explicit mesh: over batch and heads as the cached keys are. The cache never moves."""
    cached = step.key_cache
    split = (
        meshes.split_of(cached) if isinstance(cached, jax.Array) else meshes.explicit_split(cached)
    )
    by_axis = dict(zip(step.sharded_axes("key_cache"), split, strict=False))
    split = [by_axis.get(axis, ()) for axis in step.sharded_axes(name)]
    if may_be_shared(name):
        return [x * (n != 1) for x, n in zip(split, step.named()[name].shape, strict=False)]
    return split


def beside_the_cache(step: AnyRequest) -> AnyRequest:
    mesh = meshes.mesh_of(jax.tree.map(jax.typeof, step))
    return step.map(lambda name, array: meshes.resharded(array, mesh, _split(name, step)))


def _aligned(step: Step) -> Step:
    for name, array in Stored.of(step).named().items():
        split = [names or None for names in meshes.split_of(array)]
        checks.require_whole_rows(f"the sharding of cache.{FIELDS[name]}", split, step.paged)
    if step.token_starts is not None and any(_split("lengths", step)):
        raise ValueError(
            "token_starts needs a cache that is not split over the batch, because packed tokens "
            "cannot follow that split. Make the call inside a shard_map, with each shard's own "
            "tokens and token_starts"
        )
    step = beside_the_cache(step)
    if step.packed is not None and any(_split("sinks", step)):
        step = beside_the_cache(step.unpacked())
    # Inside `shard_map`, each operand that lends its type to a result varies as that result does.
    # In particular the lengths do not vary over the heads' axis.
    arrays = step.named()
    sources = step.sources() | {"query" if step.packed is None else "packed": set(arrays)}
    cast = {
        name: meshes.vary_as(arrays[name], [*map(arrays.get, x)]) for name, x in sources.items()
    }
    return step.replace(**cast)


def _ordered(results: Results, step: Step, spec: StepSpec, by_scatter: bool) -> Results:
    """The new cache waits for the output, and so does the next append.

    XLA would else copy the cache, to read one while it writes the other, or repeat the append
    inside whatever stores it. On a CPU it forgets a barrier before it decides that. There a number
    from each head's own output is scattered to no slot, in the form of the append's scatter, so
    that XLA shards it the same way.
    """
    held = lax.optimization_barrier(results.map(lambda x, y: y.reshape(spec.unmerged(x, y.shape))))
    results = jax.tree.map(lambda x, like: x.reshape(like.shape), held, results)
    if not by_scatter or results.key_cache is None:
        return results
    batch = results.output.shape[0]
    of_heads = (
        results.output[:, :1, :, :1].reshape(batch, 1, step.kv_heads, -1).max(-1, keepdims=True)
    )
    of_heads = (meshes.backward_only(of_heads) if spec.sharded else of_heads).repeat(2, axis=1)
    nowhere = jnp.full((batch, 2), -1, np.int32)  # XLA would see through a single index
    owner = None if step.token_starts is None else nowhere
    index = Index((nowhere,) * (step.key_cache.ndim - 3 + step.paged), step.paged, owner)

    def written(name: str, array: jax.Array) -> jax.Array:
        new = of_heads[..., 0] if "scales" in name else of_heads
        return index.write(array, new.astype(array.dtype)) if name in STORED else array

    return results.map(written)


def _first(copies: jax.Array) -> jax.Array:
    """JAX cannot index an axis that is split, so each device takes the first copy that it holds."""
    if not meshes.split_of(copies)[0]:
        return copies[0]
    mesh, spec = jax.typeof(copies).sharding.mesh, jax.typeof(copies).sharding.spec
    return meshes.shard_mapped(lambda held: held[0], mesh, spec, PartitionSpec(*spec[1:]))(copies)


class _StepOp(Op[Step, Results, StepSpec]):
    def __call__(self, operands: Step, spec: StepSpec) -> Results:
        return super().__call__(_aligned(operands), spec)

    def result_types(self, types: Any, spec: StepSpec) -> Results:
        tokens, rows = types.tokens, types.query_shape[:-1]
        lse = meshes.typed_like(tokens, rows, wide_dtype(tokens.dtype), axes=3)
        output = tokens.update(shape=(*rows, spec.value_dim))
        return Results.of(
            types.returned(spec), output=output, lse=lse if spec.returns_lse else None
        )

    def without_unused(self, unused: set[str], spec: StepSpec) -> StepSpec:
        """To pass on a cache that is not donated, XLA would copy it."""
        return spec.replace(passes=()) if unused >= set(spec.passes) else spec

    def lower(self, operands: Step, spec: StepSpec, context: Context) -> Results:
        place = {"sharded": context.free.devices > 1, "on_cpu": context.platform == "cpu"}
        if place["sharded"] and any(size != 1 for size in spec.batch_axes[1:]):
            self.warn(spec, _MAY_GATHER, ShardingWarning)
        return super().lower(operands, spec.replace(**place), context)

    def plain(self, operands: Step, spec: StepSpec) -> Results:
        results = stages.around(plain.run, operands, spec)
        return _ordered(results, operands, spec, by_scatter=spec.on_cpu)

    def native(self, operands: Step, spec: StepSpec, context: Context) -> Results:
        results = stages.around(functools.partial(native.run, context.platform), operands, spec)
        return _ordered(results, operands, spec, by_scatter=spec.on_cpu and spec.sharded)

    def on_explicit_mesh(self, types: Step, spec: StepSpec) -> Callable[[Step], Results]:
        in_specs, out_specs = (
            side.map(lambda name, _: PartitionSpec(*(x or None for x in _split(name, types))))
            for side in (types, self.result_types(types, spec))
        )
        return meshes.shard_mapped(
            lambda x: self(x, spec), meshes.mesh_of(types), in_specs, out_specs
        )

    def batch(self, axis: Any, operands: Step, dims: Dims, spec: StepSpec) -> tuple[Results, Dims]:
        """One step of a larger batch where that copies no cache in vain, else a loop."""
        names, arrays = {name for name, dim in dims.items() if dim is not None}, operands.named()
        if spec.passes and names.isdisjoint(spec.passes):
            results, dims = self.batch(axis, operands, dims, spec.replace(passes=()))
            return Results.of(results, operands.returned(spec)), dims
        # State that no mapped operand reaches is always the same, so `out_axes=None` may take it.
        same = {x for x, used in operands.sources().items() if axis.size != 0 and not names & used}
        returned = Results.of(operands.returned(spec), output=0, lse=spec.returns_lse or None)
        carried = sorted(same.intersection(STORED, returned.named()))
        with_batch = {name for name in dims if operands.sharded_axes(name)[:1] == ("batch",)}
        with_batch -= {
            x for x in with_batch - names if may_be_shared(x) and arrays[x].shape[0] == 1
        }
        is_batched = not operands.paged and operands.token_starts is None
        merges = is_batched and names <= with_batch and axis.size != 0 and same.isdisjoint(STORED)
        mesh_axis = axis.explicit_mesh_axis
        mapped = {
            name: batching.bdim_at_front(arrays.pop(name), dims[name], axis.size, mesh_axis)
            for name in sorted(with_batch if merges else names)
        }

        def run(given: tuple[Any, Any]) -> Results:
            step = operands.replace(**given[1])
            if merges:
                return self._merged(step, given[0], spec)
            return self._looped(step, given[0], carried, spec)

        # JAX can neither loop over an axis that is split nor merge one into another.
        if mesh_axis or (merges and meshes.split_of(mapped["lengths"])[1]):
            types = jax.tree.map(jax.typeof, (mapped, arrays))
            specs = jax.tree.map(lambda x: x.sharding.spec, types)
            inner = specs[1] | {name: x[1:] for name, x in specs[0].items()}
            inner["output"] = inner["query" if operands.packed is None else "packed"]
            inner["lse"] = inner["output"][:3]
            out_specs = returned.map(
                lambda x, _: PartitionSpec(*[mesh_axis] * (x not in carried), *inner[x])
            )
            run = meshes.shard_mapped(run, meshes.mesh_of(types), specs, out_specs)
        results = run((mapped, arrays))
        results = results.map(lambda name, x: _first(x) if name in same - {*carried} else x)
        return results, {name: None if name in same else 0 for name in results.named()}

    def _merged(self, step: Step, mapped: dict[str, jax.Array], spec: StepSpec) -> Results:
        leading = mapped["lengths"].shape[:2]
        spec = spec.replace(batch_axes=(leading[0], *(spec.batch_axes or leading[1:])))
        whole = {name: jnp.broadcast_to(x, (*leading, *x.shape[2:])) for name, x in mapped.items()}
        results = self(step.replace(**{x: lax.collapse(whole[x], 0, 2) for x in whole}), spec)
        return results.map(lambda _, x: x.reshape(*leading, *x.shape[1:]))

    def _looped(
        self, step: Step, mapped: dict[str, jax.Array], carried: list[str], spec: StepSpec
    ) -> Results:
        """Every index writes the same tokens to the `carried` arrays, so one of each serves all."""

        def one(stored: dict[str, jax.Array], each: dict[str, jax.Array]) -> tuple[Any, Results]:
            results = self(step.replace(**stored, **each), spec)
            return {x: getattr(results, x) for x in stored}, results.replace(
                **dict.fromkeys(stored)
            )

        stored, results = lax.scan(one, {x: getattr(step, x) for x in carried}, mapped)
        return results.replace(**stored)

    def jvp(self, *_: Any) -> NoReturn:
        raise NotImplementedError(
            "jax_gqa.cached_attention has no derivative. Train with jax_gqa.attention and "
            "jax_gqa.apply_rotary, or pass its inputs through jax.lax.stop_gradient"
        )


step = _StepOp("cached_attention")
