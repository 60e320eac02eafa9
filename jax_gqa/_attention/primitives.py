"""The forward and backward primitives: their types, vmap and higher derivatives."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jax_gqa._attention import buffers, lowering, plain
from jax_gqa._attention.buffers import Arrays
from jax_gqa._attention.description import Description
from jax_gqa._attention.plan import Call

Avals = Mapping[str, ShapedArray]


def _forward_types(operands: Avals) -> Avals:
    # Built from the query's own type, which carries its Explicit sharding and varying axes.
    query = operands["query"]
    spec = (*query.sharding.spec, *[None] * query.ndim)[: query.ndim - 1]
    statistic = query.update(
        shape=query.shape[:-1],
        dtype=buffers.statistic_dtype(query.dtype),
        sharding=query.sharding.update(spec=PartitionSpec(*spec)),
    )
    output = query.update(shape=(*query.shape[:-1], operands["value"].shape[-1]))
    return {"output": output, "row_max": statistic, "log_sum": statistic}


def _backward_types(operands: Avals) -> Avals:
    return {f"{name}_grad": operands[name] for name in buffers.DIFFERENTIABLE}


class Pass:
    """One direction of attention, as a primitive from named arrays to named arrays."""

    def __init__(
        self,
        name: str,
        results: Sequence[str],
        result_types: Callable[[Avals], Avals],
        in_plain_jax: Callable[[Arrays, Description], Arrays],
    ) -> None:
        self._name = name
        self.results = results
        self._result_types = result_types
        self._in_plain_jax = in_plain_jax
        self._primitive = primitive = Primitive(f"jax_gqa_attention_{name}")
        self._jitted = jax.jit(primitive.bind, static_argnames=("names", "static"))
        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._types)
        batching.fancy_primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._jvp
        mlir.register_lowering(primitive, functools.partial(self._lower, platform=None))
        for platform in lowering.PLATFORMS:
            rule = functools.partial(self._lower, platform=platform)
            mlir.register_lowering(primitive, rule, platform=platform)

    def __call__(self, arrays: Arrays, description: Description) -> Arrays:
        names = tuple(name for name in buffers.AXES if name in arrays)
        operands = (arrays[name] for name in names)
        results = self._primitive.bind(*operands, names=names, static=description)
        return dict(zip(self.results, results, strict=True))

    def _run_eagerly(self, *operands: jax.Array, **params: Any) -> Sequence[jax.Array]:
        with jax.disable_jit(False):
            return self._jitted(*operands, **params)

    def _types(
        self, *operands: ShapedArray, names: Sequence[str], static: Description
    ) -> list[ShapedArray]:
        types = self._result_types(dict(zip(names, operands, strict=True)))
        return [types[name].update(weak_type=False) for name in self.results]

    def _plain(
        self, *operands: jax.Array, names: Sequence[str], static: Description
    ) -> list[jax.Array]:
        results = self._in_plain_jax(dict(zip(names, operands, strict=True)), static)
        return [results[name] for name in self.results]

    def _batch(
        self, axis: Any, operands: Sequence[jax.Array], mapped: Sequence[int | None], **params: Any
    ) -> tuple[Sequence[jax.Array], Sequence[int | None]]:
        """The mapped axis becomes one more batch axis of a single call."""
        if all(dim is None for dim in mapped):
            return self._primitive.bind(*operands, **params), [None] * len(self.results)
        leading = (
            batching.bdim_at_front(operand, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
            for operand, dim in zip(operands, mapped, strict=True)
        )
        return self._primitive.bind(*leading, **params), [0] * len(self.results)

    def _jvp(
        self, operands: Sequence[jax.Array], tangents: Sequence[Any], **params: Any
    ) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
        """Reached only by second derivatives, which go through plain JAX."""
        moving = {
            index: tangent
            for index, tangent in enumerate(tangents)
            if not isinstance(tangent, ad.Zero) and jnp.issubdtype(tangent.dtype, jnp.floating)
        }

        def of_moving(values: Mapping[int, jax.Array]) -> list[jax.Array]:
            return self._plain(*(values.get(i, x) for i, x in enumerate(operands)), **params)

        _, result_tangents = jax.jvp(of_moving, ({i: operands[i] for i in moving},), (moving,))
        return self._primitive.bind(*operands, **params), result_tangents

    def _lower(
        self,
        context: mlir.LoweringRuleContext,
        *values: Any,
        platform: str | None,
        names: Sequence[str],
        static: Description,
    ) -> Sequence[Any]:
        call = Call(
            self._name,
            dict(zip(names, cast(Sequence[ShapedArray], context.avals_in), strict=True)),
            dict(zip(self.results, context.avals_out, strict=True)),
            static,
        )
        results = lowering.lower_to_kernel(context, platform, call, values)
        if results is not None:
            return results
        in_plain_jax = mlir.lower_fun(self._plain, multiple_results=True)
        return in_plain_jax(context, *values, names=names, static=static)


forward = Pass("forward", buffers.FORWARD_RESULTS, _forward_types, plain.forward)
backward = Pass("backward", buffers.BACKWARD_RESULTS, _backward_types, plain.backward)
