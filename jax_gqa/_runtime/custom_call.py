"""Emits an FFI call that XLA can split over its leading axes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_gqa._runtime import native


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An operand or result. All buffers of a call share their leading axes."""

    name: str
    aval: ShapedArray
    axes: Sequence[str]  # labels of the other axes; equal labels have equal sizes
    layout: Sequence[int] | None = None  # minor to major; None is row-major


def _factor_name(index: int) -> str:
    """Shardy numbers its factors i, j, ... z, z_1, z_2, ..."""
    last = ord("z") - ord("i")
    return chr(ord("i") + index) if index <= last else f"z_{index - last}"


def _sharding_attributes(
    operands: Sequence[Buffer], results: Sequence[Buffer]
) -> dict[str, ir.Attribute]:
    """Lets the leading axes be sharded. Either attribute alone still all-gathers."""
    leading = [f"leading{axis}" for axis in range(operands[0].aval.ndim - len(operands[0].axes))]
    sizes = {
        label: size
        for buffer in (*operands, *results)
        for label, size in zip((*leading, *buffer.axes), buffer.aval.shape, strict=True)
    }
    if not all(isinstance(size, int) for size in sizes.values()):
        return {}  # the rule cannot name symbolic sizes
    factor = {label: _factor_name(index) for index, label in enumerate(sizes)}

    def mappings(buffers: Sequence[Buffer]) -> str:
        return ", ".join(
            f"[{', '.join(factor[label] for label in (*leading, *buffer.axes))}]"
            for buffer in buffers
        )

    factor_sizes = ", ".join(f"{factor[label]}={size}" for label, size in sizes.items())
    whole = ", ".join(factor[label] for label in sizes if label not in leading)
    rule = (
        f"#sdy.op_sharding_rule<({mappings(operands)})->({mappings(results)}) "
        f"{{{factor_sizes}}} need_replication={{{whole}}}, custom>"
    )
    return {
        "sdy.sharding_rule": ir.Attribute.parse(rule),
        "mhlo.frontend_attributes": ir.DictAttr.get(
            {"num_batch_dims": ir.StringAttr.get(str(len(leading)))}
        ),
    }


def emit(
    context: mlir.LoweringRuleContext,
    handler: str,
    values: Sequence[ir.Value],
    operands: Sequence[Buffer],
    results: Sequence[Buffer],
    attributes: Mapping[str, Any],
) -> Sequence[Any]:
    """Calls `handler` on `values`, which `operands` describe, and returns all of `results`."""
    native.extension()
    rule = jax.ffi.ffi_lowering(
        native.target_name(handler),
        operand_layouts=[buffer.layout for buffer in operands],
        result_layouts=[buffer.layout for buffer in results],
        extra_attributes=_sharding_attributes(operands, results),
    )
    return rule(
        context.replace(avals_out=[buffer.aval for buffer in results]),
        *values,
        buffers=",".join(buffer.name for buffer in (*operands, *results)),
        **attributes,
    )
