"""Takes one case through compiling, checking and timing, for all contenders."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Literal

import jax

from benchmarks import contenders, timing
from benchmarks.cases import PASSES, Case, Inputs
from benchmarks.checking import Checker
from benchmarks.contenders import OURS, Attention, UnsupportedError


@dataclasses.dataclass
class Entry:
    """How one contender did. A wrong one is still timed, but never compared."""

    status: Literal["ok", "wrong", "failed", "unsupported"]
    note: str = ""
    errors: dict[str, float] = dataclasses.field(default_factory=dict)
    temporary_bytes: int | None = None  # XLA's buffers beyond inputs and results
    time: timing.Timing | None = None
    tflops: float | None = None
    wall_ms: float | None = None


@dataclasses.dataclass(frozen=True)
class Row:
    case: Case
    which_pass: str
    entries: dict[str, Entry]

    @property
    def target(self) -> float:
        return self.case.targets[PASSES.index(self.which_pass)]

    @property
    def ratio(self) -> float | None:
        """The fastest right peer's time divided by ours."""
        times = {
            name: entry.time.ms
            for name, entry in self.entries.items()
            if entry.status == "ok" and entry.time
        }
        ours = times.pop(OURS, None)
        return min(times.values()) / ours if ours and times else None


class Comparison:
    """Starts compiling in `pool` when constructed. Call `rows` once the pool has finished."""

    def __init__(
        self, case: Case, builders: Mapping[str, Callable[[Case], Attention]], pool: Executor
    ) -> None:
        def compile_one(name: str, which_pass: str) -> jax.stages.Compiled:
            return contenders.compile_pass(builders[name](case), case, which_pass)

        self._case = case
        self._checker = pool.submit(Checker, case)
        self._draw_inputs = pool.submit(lambda: jax.jit(case.draw_inputs).lower().compile())
        self._compiled = {
            which_pass: {name: pool.submit(compile_one, name, which_pass) for name in builders}
            for which_pass in PASSES
        }

    def rows(self, rounds: int, clock: timing.Clock) -> Iterator[Row]:
        inputs = self._draw_inputs.result()()
        expected = self._checker.result().expected(inputs)
        for which_pass, compiled in self._compiled.items():
            entries = {
                name: self._check(name, which_pass, inputs, expected, clock) for name in compiled
            }
            running = {name: compiled[name].result() for name in compiled if entries[name].errors}
            times = timing.interleave(running, inputs, rounds=rounds, clock=clock)
            for name, time in times.items():
                entries[name].time = time
                entries[name].tflops = self._case.flops(which_pass) / time.ms / 1e9
            if self._case.reports_wall_time:
                walls = timing.interleave(running, inputs, rounds=rounds, clock=timing.wall_clock)
                for name, wall in walls.items():
                    entries[name].wall_ms = wall.ms
            yield Row(self._case, which_pass, entries)

    def _check(
        self,
        name: str,
        which_pass: str,
        inputs: Inputs,
        expected: tuple[jax.Array, ...],
        clock: timing.Clock,
    ) -> Entry:
        try:
            function = self._compiled[which_pass][name].result()
            results = jax.block_until_ready(function(inputs))
            verdict = self._checker.result().judge(results, expected, is_peer=name != OURS)
            clock(function, inputs)  # a call that cannot be timed fails here, not among the rounds
        except UnsupportedError as reason:
            return Entry("unsupported", str(reason))
        except Exception as error:  # whatever one contender raises, the others still run
            return Entry("failed", f"{type(error).__name__}: {error}")
        return Entry(
            "wrong" if verdict.problems else "ok",
            "; ".join(verdict.problems),
            verdict.errors,
            getattr(function.memory_analysis(), "temp_size_in_bytes", None),
        )
