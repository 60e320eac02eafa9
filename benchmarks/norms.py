"""Checks and times residual add + layer norm in bfloat16 on a GPU, beside XLA.

A time is the sum of all GPU kernels of one jitted call, in microseconds, as the median of
interleaved rounds. Forward gives the norm and the sum. Backward takes a gradient of each, and gives
those of x, the scale and the bias. Exits non-zero if ours fails or is wrong. The columns:

  ours     `layer_norm` with a residual
  xla      the same function in jax.numpy
  fast     that with Flax's variance, mean(x * x) - mean(x)^2, which a large mean spoils
  TB/s     of ours: four arrays of x's size are read or written forward, and four more backward
  ratio    xla's time divided by ours, which the target is for
  to fast  fast's time divided by ours
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jax_gqa
from benchmarks import command_line, measuring, report, timing
from benchmarks.cases import FORWARD, PASSES
from benchmarks.contenders import OURS
from benchmarks.measuring import Entry
from benchmarks.operation_comparison import OperationComparison, Results
from benchmarks.tables import RATIO_AND_TARGET, Table

# (x, scale, bias, residual) -> (the norm of x + residual, that sum)
Norm = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]

_EPSILON = 1e-5


class NormInputs(NamedTuple):
    x: jax.Array  # [rows, columns], as are the next three
    residual: jax.Array
    output_grad: jax.Array
    sum_grad: jax.Array
    scale: jax.Array  # [columns]
    bias: jax.Array


@dataclasses.dataclass(frozen=True)
class NormCase:
    rows: int
    columns: int
    targets: tuple[float, float] = (1.20, 1.80)  # in the order of PASSES

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}"

    def bytes_moved(self, which_pass: str) -> int:
        return (4 if which_pass == FORWARD else 8) * self.rows * self.columns * 2

    def draw_inputs(self) -> NormInputs:
        """Their mean is not 0, or a long row would pass the check without being centred."""

        def normal(seed: int, *shape: int) -> jax.Array:
            return (0.5 + jax.random.normal(jax.random.key(seed), shape)).astype(jnp.bfloat16)

        return NormInputs(*normal(0, 4, self.rows, self.columns), *normal(1, 2, self.columns))


NORM_CASES = {
    case.name: case for case in (NormCase(65536, 768), NormCase(16384, 4096), NormCase(4096, 16384))
}


def ours(
    x: jax.Array, scale: jax.Array, bias: jax.Array, residual: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return jax_gqa.layer_norm(
        x, scale, bias, residual=residual, epsilon=_EPSILON, implementation="native"
    )


def stock(
    x: jax.Array, scale: jax.Array, bias: jax.Array, residual: jax.Array, fast: bool = False
) -> tuple[jax.Array, jax.Array]:
    total = x + residual
    wide = total.astype(jnp.float32)
    mean = wide.mean(axis=-1, keepdims=True)
    if fast:
        variance = jnp.square(wide).mean(axis=-1, keepdims=True) - jnp.square(mean)
    else:
        variance = jnp.square(wide - mean).mean(axis=-1, keepdims=True)
    normalised = (wide - mean) * jax.lax.rsqrt(variance + _EPSILON)
    return (normalised * scale + bias).astype(x.dtype), total


PEERS: dict[str, Norm] = {"xla": stock, "fast": functools.partial(stock, fast=True)}


def one_pass(norm: Norm, which_pass: str, inputs: NormInputs) -> Results:
    """The residual's gradient is x's. Returning it again would add a copy that CUPTI misses."""

    def forward(x: jax.Array, scale: jax.Array, bias: jax.Array) -> Results:
        return dict(zip(("output", "sum"), norm(x, scale, bias, inputs.residual), strict=True))

    if which_pass == FORWARD:
        return forward(inputs.x, inputs.scale, inputs.bias)
    results, pull_back = jax.vjp(forward, inputs.x, inputs.scale, inputs.bias)
    grads = pull_back({"output": inputs.output_grad, "sum": inputs.sum_grad})
    return results | dict(zip(("dx", "dscale", "dbias"), grads, strict=True))


@dataclasses.dataclass(frozen=True)
class NormRow:
    case: NormCase
    which_pass: str
    entries: dict[str, Entry]

    @property
    def figures(self) -> dict[str, float | None]:
        times = measuring.right_times(self.entries)
        ms = times.get(OURS)
        ratios = {name: times[name] / ms for name in times} if ms else {}
        return {
            "tb_per_s": self.case.bytes_moved(self.which_pass) / ms / 1e9 if ms else None,
            "ratio": ratios.get("xla"),
            "ratio_to_fast": ratios.get("fast"),
            "target": self.case.targets[PASSES.index(self.which_pass)],
        }


_TABLE = Table(
    {"tb_per_s": ("TB/s", ".2f"), **RATIO_AND_TARGET, "ratio_to_fast": ("to fast", ".2f")},
    label=lambda row: f"{row.case.name:<12}{row.which_pass}",
    label_width=28,
)


def run(
    cases: Sequence[NormCase],
    norms: Mapping[str, Norm],
    *,
    rounds: int,
    json_path: Path,
    clock: timing.Clock = timing.kernel_clock,
) -> bool:
    """Prints the table, writes the JSON file, and returns whether all of our results were right."""
    with command_line.compiling() as pool:
        draws = {case: measuring.start_quickly(pool, case.draw_inputs) for case in cases}
        comparisons = {
            (case, which_pass): OperationComparison(
                {name: functools.partial(one_pass, norms[name], which_pass) for name in norms},
                functools.partial(one_pass, stock, which_pass),
                jax.eval_shape(case.draw_inputs),
                pool,
            )
            for case in cases
            for which_pass in PASSES
        }

    def measured() -> Iterator[NormRow]:
        for (case, which_pass), comparison in comparisons.items():
            inputs = draws[case].result()()
            yield NormRow(case, which_pass, comparison.entries(inputs, rounds, clock))

    return report.all_right(report.publish(measured(), _TABLE, json_path), [OURS])


def main(argv: Sequence[str] | None = None) -> int:
    parser = command_line.make_parser("norms", __doc__, NORM_CASES, PEERS)
    options = command_line.parse(parser, argv)
    all_right = run(
        [NORM_CASES[name] for name in options.cases],
        {OURS: ours, **{name: PEERS[name] for name in options.peers}},
        rounds=options.rounds,
        json_path=options.json,
    )
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
