"""Reverse and forward mode over the passes: what is saved, and under which names."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jax_gqa._attention import op
from jax_gqa._attention.backends import short
from jax_gqa._attention.spec import BackwardInputs, Cotangents, Inputs, Outputs, Spec, Tangents
from jax_gqa._core import meshes
from jax_gqa._core.op import Context, Op
from jax_gqa._core.operands import Operands, field
from jax_gqa._core.recompute import linear

Arrays = TypeVar("Arrays", bound=Operands)


class Results(Operands):
    output: Array = field("G T Dv")
    lse: Array | None = field("G T", default=None)
    max_logit: Array | None = field("G T", default=None)


@dataclasses.dataclass(frozen=True)
class Passes:
    """Those of one call. A ring has its own."""

    def forward(self, inputs: Any, spec: Spec) -> Outputs:
        return op.forward(inputs, spec)

    def gradients(self, inputs: Any, given: Cotangents, spec: Spec) -> dict[str, Array]:
        return op.gradients(BackwardInputs.of(inputs, given), spec)

    def tangents(self, inputs: Any, outputs: Outputs, moving: Any, spec: Spec) -> Tangents:
        return op.tangents(inputs, outputs, moving, spec)

    def moved(self, arrays: Arrays, *, to_save: bool) -> Arrays:
        """Between [..., heads, T, D] and [..., T, heads, D], which is the order in a GPU's memory.

        Arrays are saved in the latter. Of the former, XLA would stack a scan's layers inside T
        where the batch is 1, and then copy each layer out.
        """

        def move(name: str, array: Array) -> Array:
            axes = arrays.fields()[name].axes
            if axes[-1:] not in (("D",), ("Dv",)):
                return array
            places = -2, -1 - len(axes)
            return jnp.moveaxis(array, *(places if to_save else places[::-1]))

        return arrays.map(move)


def results_of(outputs: Outputs, spec: Spec) -> Results:
    lse = outputs.row_max + outputs.log_sum if spec.returns_lse else None
    return Results(output=outputs.output, lse=lse, max_logit=outputs.max_logit)


def _with_row_max_as(kind: str, outputs: Outputs) -> Outputs:
    """Its bits are saved as a "uint", so that jax.debug_infs passes over an empty row's -inf."""
    dtype = f"{kind}{8 * outputs.row_max.itemsize}"
    return outputs.replace(row_max=lax.bitcast_convert_type(outputs.row_max, dtype))


def _outputs_to_save(inputs: Any, spec: Spec, passes: Passes) -> Outputs:
    return _with_row_max_as("uint", passes.moved(passes.forward(inputs, spec), to_save=True))


def _restored(outputs: Outputs, passes: Passes) -> Outputs:
    return _with_row_max_as("float", passes.moved(outputs, to_save=False))


def _save(inputs: Any, outputs: Outputs, spec: Spec, passes: Passes) -> tuple[Outputs, Any]:
    """(the outputs, what the derivatives read)

    The names let a jax.checkpoint policy keep the outputs and skip the second forward call.
    """

    def named(name: str, array: Array) -> Array:
        default = "jax_gqa_output" if name in ("output", "low_bits") else "jax_gqa_lse"
        return checkpoint_name(array, spec.checkpoint_name or default)

    kept = outputs.replace(max_logit=None).map(named)
    return kept.replace(max_logit=outputs.max_logit), (passes.moved(inputs, to_save=True), kept)


def _pull(spec: Spec, passes: Passes, saved: Any, output_grad: Array, lse_grad: Any) -> Any:
    inputs = passes.moved(saved[0], to_save=False)
    given = Cotangents.of(_restored(saved[1], passes), output_grad=output_grad, lse_grad=lse_grad)
    grads = passes.gradients(inputs, given, spec)

    def cotangent(name: str, array: Array) -> Array | None:
        """Any other float that has no gradient is a KeyError here, and never a silent zero."""
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        return grads[name] if is_float and "_aux" not in name else grads.get(name)

    return inputs.map(cotangent)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _in_reverse_mode(inputs: Any, spec: Spec, passes: Passes) -> Results:
    return results_of(passes.forward(inputs, spec), spec)


def _forward_rule(inputs: Any, spec: Spec, passes: Passes) -> tuple[Results, Any]:
    outputs = _outputs_to_save(inputs, spec.replace(precise_output=True), passes)
    outputs, saved = _save(inputs, outputs, spec, passes)
    return results_of(_restored(outputs, passes), spec), saved


def _backward_rule(spec: Spec, passes: Passes, saved: Any, cotangents: Results) -> tuple[Any]:
    return (_pull(spec, passes, saved, cotangents.output, cotangents.lse),)


_in_reverse_mode.defvjp(_forward_rule, _backward_rule)

_in_both_modes = jax.custom_jvp(_outputs_to_save, nondiff_argnums=(1, 2))


@functools.partial(_in_both_modes.defjvp, symbolic_zeros=True)
def _tangent_rule(spec: Spec, passes: Passes, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """The tangent pass, as a linear map whose transpose is the backward pass."""
    (inputs,) = primals
    moving = {
        name: x
        for name, x in tangents[0].named().items()
        if not isinstance(x, SymbolicZero) and jnp.issubdtype(x.dtype, jnp.floating)
    }
    outputs = _in_both_modes(inputs, spec.replace(precise_output=True), passes)
    outputs, saved = _save(inputs, outputs, spec, passes)

    def push(saved: Any, moving: dict[str, Array]) -> tuple[Array, Array]:
        inputs = passes.moved(saved[0], to_save=False)
        found = passes.tangents(inputs, _restored(saved[1], passes), moving, spec)
        return found.output_tangent, found.lse_tangent

    def pull(saved: Any, cotangents: tuple[Array, Array]) -> dict[str, Array | None]:
        grads = _pull(spec, passes, saved, *cotangents).named()
        return {name: grads.get(name) for name in names}

    names = tuple(moving)
    output, lse = linear(push, pull, saved, moving)
    outputs = outputs if spec.precise_output else outputs.replace(low_bits=None)
    pushed = passes.moved(Results(output=output), to_save=True).output
    zeros = zero_from_primal(outputs, symbolic_zeros=True)
    return outputs, zeros.replace(output=pushed, log_sum=lse)


def forward_with_tangents(inputs: Any, spec: Spec, passes: Passes) -> Outputs:
    """All of the log-sum-exp's derivative is in log_sum."""
    return _restored(_in_both_modes(inputs, spec, passes), passes)


def differentiable(inputs: Any, spec: Spec, passes: Passes) -> Results:
    """It saves the inputs and the forward pass's outputs."""
    if spec.forward_mode:
        return results_of(forward_with_tangents(inputs, spec, passes), spec)
    return _in_reverse_mode(inputs, spec, passes)


class _WithBias(Op[Inputs, Results, Spec]):
    """A whole call, as an op that is mapped before it is differentiated.

    vmap maps a custom_vjp's backward rule, which would form the gradient of a shared bias for each
    entry and then sum them. Here the mapped axis becomes a batch axis, over which the kernel sums.
    """

    keeps_mesh = True

    def result_types(self, types: Inputs, spec: Spec) -> Results:
        outputs = op.forward_types(types, spec)
        return Results.of(outputs, lse=outputs.log_sum if spec.returns_lse else None)

    def plain(self, operands: Inputs, spec: Spec) -> Results:
        return differentiable(meshes.vary_alike(operands), spec, Passes())

    def native(self, operands: Inputs, spec: Spec, context: Context) -> None:
        return None

    def jvp(self, operands: Inputs, tangents: Mapping[str, Any], spec: Spec) -> Any:
        return self.plain_jvp(operands, tangents, spec)


_with_bias = _WithBias("attention")


def fused(inputs: Inputs, spec: Spec) -> Results:
    """One call on the kernels."""
    inputs = meshes.vary_alike(inputs)
    if inputs.sinks is None:
        spec = spec.replace(whole_softmax=True, short_rows=short.traced_rows(inputs))
    return (
        differentiable(inputs, spec, Passes()) if inputs.bias is None else _with_bias(inputs, spec)
    )
