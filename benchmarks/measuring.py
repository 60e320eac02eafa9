"""Compiles, checks and times contenders, so that one's failure does not stop the others."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, Future
from typing import Any, Literal

import jax

from benchmarks import checking, timing
from benchmarks.contenders import OURS, UnsupportedError


@dataclasses.dataclass
class Entry:
    """How one contender did. A wrong one is still timed, but never compared."""

    status: Literal["ok", "wrong", "failed", "unsupported"]
    note: str = ""
    errors: dict[str, float] = dataclasses.field(default_factory=dict)
    temporary_bytes: int | None = None  # XLA's buffers beyond inputs and results
    copies: list[str] = dataclasses.field(default_factory=list)  # made by XLA, such as s32[8]
    time: timing.Timing | None = None
    tflops: float | None = None
    wall_ms: float | None = None

    @classmethod
    def of_error(cls, error: Exception) -> "Entry":
        if isinstance(error, UnsupportedError):
            return cls("unsupported", str(error))
        return cls("failed", f"{type(error).__name__}: {error}")

    @classmethod
    def of_relative_errors(cls, errors: dict[str, float], bounds: Mapping[str, float]) -> "Entry":
        problems = [
            f"{name} has a relative error of {error:.1e}"
            for name, error in errors.items()
            if not error <= bounds[name]  # which NaN fails too
        ]
        return cls("wrong" if problems else "ok", "; ".join(problems), errors)

    def describing(self, program: jax.stages.Compiled) -> "Entry":
        temporary_bytes = getattr(program.memory_analysis(), "temp_size_in_bytes", None)
        return dataclasses.replace(
            self, temporary_bytes=temporary_bytes, copies=copied_arrays(program)
        )


def right_times(entries: Mapping[str, Entry]) -> dict[str, float]:
    return {name: x.time.ms for name, x in entries.items() if x.status == "ok" and x.time}


def ratio(entries: Mapping[str, Entry], our_forms: Iterable[str] = ()) -> float | None:
    """The fastest right peer's time divided by ours. Our other forms are no peers."""
    times = right_times(entries)
    peers = [times[name] for name in times.keys() - {OURS, *our_forms}]
    return min(peers) / times[OURS] if peers and OURS in times else None


def compiled(
    function: Callable[..., Any], *shapes: Any, options: Any = None, donate: tuple[int, ...] = ()
) -> jax.stages.Compiled:
    lowered = jax.jit(function, donate_argnums=donate).lower(*shapes)
    return lowered.compile(compiler_options=options)


def start_quickly(
    pool: Executor,
    function: Callable[..., Any],
    *shapes: Any,
    options: Mapping[str, Any] | None = None,
    donate: tuple[int, ...] = (),
) -> Future[jax.stages.Compiled]:
    """Starts compiling in `pool`, without tuning any product."""
    options = {**checking.QUICK_COMPILE, **(options or {})}
    return pool.submit(compiled, function, *shapes, options=options, donate=donate)


def copied_arrays(program: jax.stages.Compiled) -> list[str]:
    """XLA leaves plain copies to the driver, where CUPTI does not see them."""
    return re.findall(r" = \(?(\w+\[[\d,]*\])[^=]* copy(?:-start)?\(", program.as_text() or "")


def check_and_time(
    names: Iterable[str],
    check: Callable[[str], tuple[Any, Entry]],
    *arguments: Any,
    rounds: int,
    clock: timing.Clock,
) -> dict[str, Entry]:
    """`check` gives a contender's function, to be timed on `arguments`, and judges its results."""
    entries, running = {}, {}
    for name in names:
        try:
            function, entries[name] = check(name)
            clock(function, *arguments)  # a call that cannot be timed fails here, not in the rounds
            running[name] = function
        except Exception as error:  # whatever one contender raises, the others still run
            entries[name] = Entry.of_error(error)
    for name, time in timing.interleave(running, *arguments, rounds=rounds, clock=clock).items():
        entries[name].time = time
    return entries
