"""The passes as ops, and the gradients and tangents that they give together."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jax_gqa._attention import chunks, float8, grouping, score
from jax_gqa._attention.backends import launch, plain
from jax_gqa._attention.grouping import is_ungrouped
from jax_gqa._attention.partition import Kernel, Partition
from jax_gqa._attention.spec import (
    AuxGrad,
    BackwardInputs,
    Gradients,
    Inputs,
    Outputs,
    ScoreGrad,
    ScoreGradInputs,
    Spec,
    TangentInputs,
    Tangents,
)
from jax_gqa._core import auto_mesh, meshes, native
from jax_gqa._core.arguments import wide_dtype
from jax_gqa._core.errors import NoKernelError, ShardingWarning
from jax_gqa._core.op import GPU_PLATFORMS, Context, Op
from jax_gqa._core.operands import Operands

In = TypeVar("In", bound=Inputs)
Out = TypeVar("Out", bound=Operands)


def _stated_sequence_split(operands: Inputs, context: Context) -> meshes.Axes | None:
    *batch, groups, group, queries, head_dim = operands.query.shape
    heads = groups * group, operands.key.shape[-3]
    return auto_mesh.sequence_split(context.rule, (*batch, queries), heads, head_dim)


def _summed_in_parts(call: launch.Call, plan: launch.Plan, parts: int) -> dict[str, Array]:
    """The score_grad pass, with a new first axis that the kernel keeps and XLA then sums."""

    def split(_: str, x: Array) -> Array:
        return x[None] if len(x) == 1 else x.reshape(parts, -1, *x.shape[1:])

    results = call.results.map(lambda _, x: x.update(shape=(parts, *x.shape)))
    cut = dataclasses.replace(call, operands=call.operands.map(split), results=results)
    sums = launch.run(cut, plan, stays_whole=True)["score_grad"]
    return {"score_grad": sums.sum(0, wide_dtype(sums.dtype)).astype(sums.dtype)}


class _Pass(Op[In, Out, Spec]):
    def __init__(
        self,
        kind: str,
        types: Callable[[Any, Spec], Out],
        in_plain_jax: Callable[[In, Spec], Out],
        name: str = "",
    ) -> None:
        super().__init__(f"attention_{name or kind}")
        self.warns = kind in ("forward", "tangent")
        self._kind, self._types, self._plain = kind, types, in_plain_jax

    def result_types(self, types: In, spec: Spec) -> Out:
        return self._types(types, spec)

    def plain(self, operands: In, spec: Spec) -> Out:
        query, key, copies = operands.query, operands.key, 1
        if is_ungrouped(operands):
            copies = grouping.repeats(query.shape[-3], query, key, key.shape[-3])
        return grouping.run_grouped(self._plain, operands, spec, copies)

    def _partition(self, types: In, spec: Spec) -> Partition:
        def kernel(arrays: Mapping[str, Any]) -> dict[str, Array]:
            return grouping.run_grouped(self, types.replace(**arrays), spec).named()

        return Partition(types, self.result_types(types, spec), kernel)

    def on_explicit_mesh(self, types: In, spec: Spec) -> Callable[[In], Out]:
        partition, split = self._partition(types, spec), meshes.explicit_split(types.query)[:-2]
        sharded = partition.by_shard_map(meshes.mesh_of(types), split)
        return lambda operands: partition.results.replace(**sharded(operands.named()))

    def lower(self, operands: In, spec: Spec, context: Context) -> Out:
        lower = functools.partial(super().lower, context=context)
        over = None if spec.chunk_axes else _stated_sequence_split(operands, context)
        if over and (warning := chunks.obstacle(operands, operands.query.shape[-2], over)):
            self.warn(spec, warning, ShardingWarning)
            over = None
        if over and self._kind == "score_grad" and operands.query.shape[-2] == over.shards:
            lower = functools.partial(_as_a_sum_over_one_query, lower)
        return chunks.run(lower, operands, spec, over) if over else lower(operands, spec)

    def native(self, operands: In, spec: Spec, context: Context) -> Out:
        grouped = jax.eval_shape(grouping.grouped, operands) if is_ungrouped(operands) else operands
        plan = launch.select(context.platform, self._call(grouped, spec))

        def direct(arrays: Mapping[str, Any]) -> Mapping[str, Any]:
            given = operands.replace(**arrays)
            if is_ungrouped(given):
                again = functools.partial(self.native, context=context)
                return grouping.run_grouped(again, given, spec).named()
            stays_whole = context.free.devices == 1 and not context.for_export
            call = self._call(given, spec)
            if stays_whole and (parts := launch.batch_parts(context.platform, call, plan)) > 1:
                return _summed_in_parts(call, plan, parts)
            return launch.run(call, plan, stays_whole)

        def warn(limit: str) -> None:
            advice = "An Explicit mesh or a shard_map over all axes has no such limit"
            self.warn(spec, f"on an Auto mesh, with {limit}. {advice}", ShardingWarning)

        partition = self._partition(jax.tree.map(meshes.bare, operands), spec)
        kernel: Kernel = direct
        if context.free.devices > 1:
            tag = native.target_name(self._kind), spec, plan.attributes
            kernel = partition.on_auto_mesh(context, direct, warn, tag, spec.chunk_axes)
        return partition.results.replace(**kernel(operands.named()))

    def _call(self, operands: In, spec: Spec) -> launch.Call:
        results = self.result_types(jax.tree.map(meshes.bare, operands), spec)
        return launch.Call(self._kind, operands, results, spec)

    def without_unused(self, unused: set[str], spec: Spec) -> Spec:
        """Under jax.checkpoint only the second forward call is read by a backward one."""
        return spec.replace(precise_output=False) if "low_bits" in unused else spec


class _Float8Forward(_Pass[Inputs, Outputs]):
    """Where no kernel has float8 products, XLA rounds the tokens for the usual forward pass."""

    def plain(self, operands: Inputs, spec: Spec) -> Outputs:
        return float8.in_wider_products(forward.plain, operands, spec)

    def native(self, operands: Inputs, spec: Spec, context: Context) -> Outputs:
        try:
            return super().native(operands, spec, context)
        except NoKernelError as reason:
            wider = functools.partial(forward.native, context=context)
            outputs = float8.in_wider_products(wider, operands, spec)
            if context.platform in GPU_PLATFORMS:
                self.warn(
                    spec,
                    "rounds to float8 but multiplies in 16 bits, which is slower than with no "
                    f"compute_dtype: {reason}",
                )
            return outputs

    def jvp(self, operands: Inputs, tangents: Mapping[str, Any], spec: Spec) -> NoReturn:
        raise TypeError(
            "jax_gqa.attention with compute_dtype has no derivative. Leave compute_dtype out to "
            "differentiate the call, or pass its arrays through jax.lax.stop_gradient"
        )


def _per_row(query: Any) -> Any:
    return meshes.typed_like(query, query.shape[:-1], wide_dtype(query.dtype), axes=-1)


def forward_types(types: Any, spec: Spec) -> Outputs:
    rows = _per_row(types.query)
    output = types.query.update(shape=(*rows.shape, types.value.shape[-1]))
    has_low_bits = spec.precise_output and output.dtype.itemsize == 2
    low_bits = output.update(dtype=jnp.uint16) if has_low_bits else None
    max_logit = rows.update(dtype=jnp.float32) if spec.returns_max_logit else None
    return Outputs(
        output=output, low_bits=low_bits, row_max=rows, log_sum=rows, max_logit=max_logit
    )


def _backward_types(types: Any, spec: Spec) -> Gradients:
    return Gradients(
        query_grad=types.query,
        key_grad=types.key,
        value_grad=types.value,
        scale_grad=None if types.scale is None else _per_row(types.query),
        delta=_per_row(types.query) if spec.returns_delta else None,
    )


def _tangent_types(types: Any, spec: Spec) -> Tangents:
    return Tangents(output_tangent=types.output, lse_tangent=types.log_sum)


def _as_a_sum_over_one_query(lower: Callable[..., Any], operands: Any, spec: Spec) -> Any:
    """That is what the kernels take a result of one row for, so they give it in float32."""
    _, dtype = plain.score_grad_type(operands, spec)
    summed = tuple(sorted({*spec.summed_axes, -2}))
    return lower(operands, spec.replace(summed_axes=summed)).map(lambda _, x: x.astype(dtype))


def _score_grad_types(types: Any, spec: Spec) -> ScoreGrad:
    return ScoreGrad(
        score_grad=meshes.typed_like(types.query, *plain.score_grad_type(types, spec), -1)
    )


def _aux_grad_types(types: Any, spec: Spec) -> AuxGrad:
    heads, wanted = types.query.shape[:-2], score.aux_with_gradient(types, spec)
    grads = (
        meshes.typed_like(types.query, (*heads, x.shape[-1]), x.dtype, -2) for x in types.score_aux
    )
    return AuxGrad(score_aux_grad=tuple(x if i in wanted else None for i, x in enumerate(grads)))


forward = _Pass("forward", forward_types, plain.forward)
float8_forward = _Float8Forward("forward", forward_types, plain.forward, "float8_forward")
backward = _Pass("backward", _backward_types, plain.backward)
tangent = _Pass("tangent", _tangent_types, plain.tangent)
score_grad = _Pass("score_grad", _score_grad_types, plain.score_grad)
aux_grad = _Pass("aux_grad", _aux_grad_types, plain.aux_grad)


def gradients(saved: BackwardInputs, spec: Spec) -> dict[str, Array]:
    """Of every differentiable input, by field."""
    operands = saved.replace(sinks=None)
    results = backward(operands, spec.replace(returns_delta=score.needs_delta(saved, spec)))

    def summed(**wanted: Any) -> Array:
        return score_grad(ScoreGradInputs.of(operands, results), spec.replace(**wanted)).score_grad

    grads = {"query": results.query_grad, "key": results.key_grad, "value": results.value_grad}
    if score.aux_with_gradient(saved, spec):
        shares = aux_grad(ScoreGradInputs.of(operands, results), spec).score_aux_grad
        for i, (array, share) in enumerate(zip(saved.score_aux, shares, strict=True)):
            if share is not None:
                shared = [axis for axis, size in enumerate(array.shape) if size == 1]
                grads[f"score_aux{i}"] = share.sum(shared, keepdims=True)
    return grads | score.gradients(saved, results, summed)


def tangents(inputs: Inputs, outputs: Outputs, moving: Mapping[str, Array], spec: Spec) -> Tangents:
    """`moving` has the inputs' tangents that are not 0, by field."""
    arrays = inputs.named()
    needed = (x for x in ("query", "key", "value", "scale", "slopes", "sinks") if x in arrays)
    given = {f"{x}_tangent": moving.get(x, jnp.zeros_like(arrays[x])) for x in needed}
    wanted = score.aux_with_gradient(inputs, spec)
    aux = {i: moving[name] for i in wanted if (name := f"score_aux{i}") in moving}
    bias = moving.get("bias")
    if inputs.bias is None and spec.score_mod and (row_bias := spec.score_mod.row_bias) in aux:
        bias = aux.pop(row_bias)[..., None]  # the kernels take a bias's tangent, but no aux array's
        inputs = inputs.replace(bias=jnp.zeros_like(bias))
    of_aux = tuple(map(aux.get, range(len(inputs.score_aux))))
    optional = {"bias_tangent": bias, "score_aux_tangent": of_aux}
    return tangent(meshes.vary_alike(TangentInputs.of(inputs, outputs, **given, **optional)), spec)
