"""Attention in float8, rounding included, beside cuDNN on inputs that are already rounded."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import checking
from benchmarks.cases import training
from benchmarks.driver import FORWARD, OURS, Checked, Results

_FLOAT8 = jnp.float8_e4m3fn
# Relative RMS error of a block. Rounding q, k, v and the weights gives about 0.053.
_TOLERANCE = 0.1
# cuDNN multiplies its weights, and its output, by these before it rounds them.
_WEIGHT_SCALE, _OUTPUT_SCALE = 256.0, 64.0

Inputs = tuple[training.Inputs, list[jax.Array]]  # with query, key and value in float8


def _ours(case: training.Case, inputs: Inputs, **options: Any) -> jax.Array:
    return training.ours(case, **options)(*inputs[0][:3], inputs[0].lengths)


def _cudnn(case: training.Case, inputs: Inputs) -> jax.Array:
    """Its output is float8 too."""
    from jax._src.cudnn import fused_attention_stablehlo as fused

    scales = dict.fromkeys(fused.fp8_params_keys, 1.0)
    scales |= {"scale_s": _WEIGHT_SCALE, "descale_s": 1 / _WEIGHT_SCALE, "scale_o": _OUTPUT_SCALE}
    return fused.dot_product_attention(
        *inputs[1],
        fp8_params={name: np.full((1, 1, 1, 1), x, np.float32) for name, x in scales.items()},
        scale=case.head_dim**-0.5,
        mask_type=fused.MaskType.CAUSAL if case.is_causal else fused.MaskType.NO_MASK,
        use_fp8=True,
    )[0]


class Case(training.Case):
    contenders: ClassVar = {
        OURS: functools.partial(_ours, compute_dtype=_FLOAT8),
        "bfloat16": _ours,
        "cudnn": _cudnn,
    }
    our_forms = (OURS, "bfloat16")
    passes = (FORWARD,)

    def draw_inputs(self) -> Inputs:
        inputs = super().draw_inputs()
        return inputs, [x.astype(_FLOAT8) for x in inputs[:3]]

    def reference(self, inputs: Inputs) -> Results:
        return {"output": super().reference(inputs[0])["output"]}

    def function(self, contender: Any, which_pass: str) -> Callable[[Inputs], jax.Array]:
        return functools.partial(contender, self)

    def check(self, name: str, program: Any, inputs: Inputs, expected: Results) -> Checked:
        output = program(inputs)
        if output.dtype == _FLOAT8:
            output = output.astype(self.dtype) / _OUTPUT_SCALE
        squares = checking.row_squares(output, expected["output"])
        tolerance = checking.TOLERANCE if name == "bfloat16" else _TOLERANCE
        return program, {"output": checking.judge_blocks(squares, tolerance)}

    def figures(self, which_pass: str, ms: Mapping[str, float]) -> dict[str, float]:
        gain = {"gain": ms["bfloat16"] / ms[OURS]} if "bfloat16" in ms else {}
        return super().figures(which_pass, ms) | gain


def _like(name: str, target: float | None = None, **changes: Any) -> Case:
    case = training.CASES[name]
    fields = {field.name: getattr(case, field.name) for field in dataclasses.fields(case)}
    own = {"name": f"float8-{name}", "targets": (target, None), "reports_wall_time": False}
    return Case(**fields | own | changes)


CASES = {
    case.name: case
    for case in (
        _like("full-8k", 1.05),
        _like("llama-8k", 1.05),
        _like("d256-8k", 1.05, is_causal=False),
        _like("llama-2k"),
        _like("d64-4k"),
    )
}
