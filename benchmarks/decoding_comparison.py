"""Takes one decoding case through compiling, checking and timing, for all contenders."""

import dataclasses
import functools
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

import jax
import numpy as np

from benchmarks import checking, measuring, timing
from benchmarks.contenders import NO_COMMAND_BUFFERS, OURS
from benchmarks.decoding_cases import DecodingCase, DecodingInputs
from benchmarks.decoding_contenders import PAGED, STEP, Builder, Cache, Step
from benchmarks.measuring import Entry, compiled

OUR_FORMS = (OURS, STEP, PAGED)


@dataclasses.dataclass(frozen=True)
class DecodingRow:
    case: DecodingCase
    entries: dict[str, Entry]

    @property
    def figures(self) -> dict[str, float | None]:
        """What follows from the times of the right results."""
        ours, step, paged = map(measuring.right_times(self.entries).get, OUR_FORMS)
        reads_once = ours and not self.case.is_prefill
        return {
            "tb_per_s": self.case.bytes_read / ours / 1e9 if reads_once else None,
            "ratio": measuring.ratio(self.entries, OUR_FORMS),
            "target": self.case.target,
            "step_extra_us": 1e3 * (step - ours) if step and ours else None,
            "paged_share": step / paged if step and paged else None,
        }


class RepeatedStep(jax.stages.Wrapped):
    """Hands a donated cache from call to call, each time with the lengths that it began with.

    The lengths come from the host, so resetting them launches no kernel. The base class tells JAX's
    profiler not to wrap this in `jit`.
    """

    def __init__(self, advance: jax.stages.Compiled, cache: Cache) -> None:
        self._advance, self._cache, self._lengths = advance, cache, np.array(cache.lengths)

    def __call__(self, inputs: DecodingInputs) -> jax.Array:
        rewound = self._cache.replace(lengths=jax.device_put(self._lengths.copy()))
        output, self._cache = self._advance(rewound, inputs)
        return output


def _compile_contender(
    builder: Builder, case: DecodingCase, shapes: DecodingInputs
) -> tuple[jax.stages.Compiled, jax.stages.Compiled | None]:
    """The program to time and, for a step, the one that fills its cache."""
    contender = builder(case)
    if not isinstance(contender, Step):
        return compiled(contender, shapes, options=NO_COMMAND_BUFFERS), None
    cache = jax.eval_shape(contender.fill_cache, shapes)
    advance = compiled(contender.advance, cache, shapes, options=NO_COMMAND_BUFFERS, donate=(0,))
    return advance, compiled(contender.fill_cache, shapes, options=checking.QUICK_COMPILE)


class DecodingComparison:
    """Starts compiling in `pool` when constructed. Call `row` once the pool has finished."""

    def __init__(self, case: DecodingCase, builders: Mapping[str, Builder], pool: Executor) -> None:
        self.case = case
        shapes = jax.eval_shape(case.draw_inputs)
        self._compiled = {
            name: pool.submit(_compile_contender, builder, case, shapes)
            for name, builder in builders.items()
            if case.runs_peers or name in OUR_FORMS
        }
        quickly = functools.partial(measuring.start_quickly, pool)
        self._draw = quickly(case.draw_inputs)
        self._reference = quickly(case.expected_output, shapes)
        self._block_squares = quickly(
            functools.partial(checking.block_squares, "output"),
            shapes.query,
            jax.ShapeDtypeStruct(shapes.query.shape, np.float32),
            shapes.query_lengths,
        )

    def row(self, rounds: int, clock: timing.Clock) -> DecodingRow:
        inputs = self._draw.result()()
        expected = self._reference.result()(inputs)

        def check(name: str) -> tuple[Any, Entry]:
            program, fill_cache = self._compiled[name].result()
            function = RepeatedStep(program, fill_cache(inputs)) if fill_cache else program
            # The second output shows that repeating a step does the same work again.
            entry = self._judge([function(inputs), function(inputs)], expected, inputs)
            return function, entry.describing(program)

        entries = measuring.check_and_time(
            self._compiled, check, inputs, rounds=rounds, clock=clock
        )
        return DecodingRow(self.case, entries)

    def _judge(
        self, outputs: list[jax.Array], expected: jax.Array, inputs: DecodingInputs
    ) -> Entry:
        for output in outputs:
            squares = self._block_squares.result()(output, expected, inputs.query_lengths)
            error, problem = checking.judge_blocks(*jax.device_get(squares))
            if problem:
                return Entry("wrong", problem, {"output": error})
        return Entry("ok", errors={"output": error})
